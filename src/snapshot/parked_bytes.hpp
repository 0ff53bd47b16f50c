#pragma once

#include <filesystem>
#include <memory>

#include "base/descriptor.hpp"
#include "snapshot/shared_source.hpp"
#include "transfer/host_bytes.hpp"

namespace vramp::detail {

/// Parking leaves this much host memory free, so that the kernel has no reason to kill a process.
inline constexpr std::uint64_t kHostHeadroom = std::uint64_t{256} << 20U;

/// Throws OutOfMemory unless that much can be filled, with the headroom left. Cgroup limits count.
void require_host_memory(std::size_t bytes, std::string_view advice);

/// Throws Error unless the file system of `file`, which is in `folder`, can take that much more.
/// Asking first keeps a hopeless request from filling the disk, or the memory, for a moment.
void require_room_in_file(const Descriptor& file, std::size_t bytes, const std::string& folder);

/// Where bytes wait while they are off the device. Each range is read back as it was put.
/// Destruction returns the room.
class ParkedBytes : public HostBytes {
 public:
  /// Throws OutOfMemory if the host lacks the room; cgroup limits count.
  static std::unique_ptr<ParkedBytes> in_memory(std::size_t bytes);

  /// The same in a memory file, which the worker can pin. It is plain memory if the kernel cannot
  /// give such a file huge pages, since filling it would then be several times slower.
  static std::unique_ptr<ParkedBytes> in_shareable_memory(std::size_t bytes);

  enum class Name { none, kept };

  /// A file that only the user can read. Without a name, it goes with the process.
  /// Reading a range that was damaged throws Error (invalid_file).
  static std::unique_ptr<ParkedBytes> in_folder(const std::filesystem::path& folder,
                                                std::size_t bytes, Name name);

  /// Call it after put(). Once it returns, the original can go.
  virtual void commit() = 0;

  /// Null unless it is a memory file.
  [[nodiscard]] virtual const SharedSource* as_source() const noexcept { return nullptr; }
};

}  // namespace vramp::detail
