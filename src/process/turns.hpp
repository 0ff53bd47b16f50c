#pragma once

#include <sys/types.h>

#include <string>

#include "protocol/keeper_directory.hpp"

namespace vramp::detail {

/// Locks that all of the user's processes share, held until destruction or death. Take processes,
/// then the host, then GPUs, and each kind in ascending order.
class Turns {
 public:
  explicit Turns(const KeeperDirectory& directory);

  void take_process(pid_t pid, const Deadline& deadline);
  void take_gpu(const std::string& uuid, const Deadline& deadline);
  void take_host(const Deadline& deadline);
  void take_names();

  /// The locks also last while a copy of this is open.
  [[nodiscard]] const Descriptor& descriptor() const noexcept { return file_; }

 private:
  void take(std::uint64_t byte, std::string_view subject, const Deadline& deadline);

  Descriptor file_;
};

}  // namespace vramp::detail
