#pragma once

#include <filesystem>
#include <vector>

#include "base/descriptor.hpp"

namespace vramp::detail {

/// The guard of one file; see snapshot/guard_protocol.hpp. It must be its process's only thread.
class FileGuard {
 public:
  /// Takes the lease, and listens. Throws Error with the reason if the file cannot be guarded.
  explicit FileGuard(std::filesystem::path path);

  /// Returns when it has no clients any more, or when they have their copy.
  void run();

 private:
  void admit_client();
  void await_event(int timeout_ms);
  void rescue();

  std::filesystem::path path_;
  Descriptor file_;
  Descriptor writer_signal_;
  Descriptor listener_;  // Empty if the file has another guard.
  std::vector<Descriptor> clients_;
  bool has_writer_ = false;
};

}  // namespace vramp::detail
