#pragma once

#include <filesystem>
#include <memory>

#include "transfer/host_bytes.hpp"

namespace vramp::detail {

/// Parking leaves this much host memory free, so that the kernel has no reason to kill a process.
inline constexpr std::uint64_t kHostHeadroom = std::uint64_t{256} << 20U;

/// Where bytes wait while they are off the device. Each range is read back as it was put.
/// Destruction returns the room.
class ParkedBytes : public HostBytes {
 public:
  /// Throws OutOfMemory if the host lacks the room; cgroup limits count.
  static std::unique_ptr<ParkedBytes> in_memory(std::size_t bytes);

  /// A file that only the user can read and that has no name, so it goes with the process.
  /// Reading a range that was damaged throws Error (invalid_file).
  static std::unique_ptr<ParkedBytes> in_folder(const std::filesystem::path& folder,
                                                std::size_t bytes);

  /// After the last put(). Once it returns, the original can go.
  virtual void commit() = 0;
};

}  // namespace vramp::detail
