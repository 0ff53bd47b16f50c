#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "vramp/device.hpp"

namespace vramp::detail {

/// One way for two processes to pass something back and forth. Each makes its side of it.
class Rally {
 public:
  Rally() = default;
  Rally(const Rally&) = delete;
  Rally& operator=(const Rally&) = delete;
  virtual ~Rally() = default;

  /// One round trip: the server sends and receives, and its partner the reverse.
  virtual void play() = 0;

  /// For the server. Throws Error unless the bytes are what `rounds` should have made them.
  virtual void verify(std::size_t rounds) = 0;
};

struct Court {
  std::string prefix;  ///< Of the names.
  bool serves = false;
  Device* device = nullptr;
  std::filesystem::path peer_library;
  Deadline deadline;
};

/// `kind` is one of those in ipc_bench.cpp.
std::unique_ptr<Rally> make_rally(const std::string& kind, const Court& court);

}  // namespace vramp::detail
