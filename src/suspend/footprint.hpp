#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/fields.hpp"
#include "device/gpu_usage.hpp"
#include "suspend/process_handle.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

/// It stands in for the size of a context that cannot be measured.
inline constexpr std::uint64_t kLargeContext = std::uint64_t{768} << 20U;

using BytesByUuid = std::map<std::string, std::uint64_t>;

inline constexpr std::uint64_t kRestoreMargin = std::uint64_t{256} << 20U;

/// What a process had just before its checkpoint, without its parked regions. Afterwards the driver
/// does not tell, and restoring it without that much room would lose it.
struct Footprint {
  static constexpr RecordKind kKind = RecordKind::footprint;

  struct OnGpu {
    std::string uuid;
    std::uint64_t bytes = 0;

    /// Restoring needs no larger margin than this, which is what was free while the process ran.
    std::uint64_t margin_limit = 0;

    static auto fields(auto& self) {
      return std::tuple(field(1, self.uuid), field(2, self.bytes), field(3, self.margin_limit));
    }
  };

  std::vector<OnGpu> gpus{};  ///< Empty if the driver did not list the process.
  std::uint64_t private_bytes = 0;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.gpus), field(2, self.private_bytes));
  }

  /// `parked` is what its whole family has just taken off the GPUs.
  static Footprint measure(const ProcessHandle& process, std::span<const GpuUsage> usage,
                           const BytesByUuid& parked);
  [[nodiscard]] std::uint64_t gpu_bytes() const;
};

struct Checkpointed {
  Footprint footprint;
  std::uint64_t private_bytes = 0;  ///< Now, with what came from the GPU.
};

/// The free memory that each GPU must have before they are restored and `parked` is woken. It
/// includes a margin, but never so much that the GPU which held them could not pass. Pure.
BytesByUuid room_needed(std::span<const Checkpointed> processes, const BytesByUuid& parked,
                        std::span<const GpuUsage> usage);

/// Throws no_room_to_resume() unless every GPU has it.
void require_room(const BytesByUuid& needed, std::span<const GpuUsage> usage);

/// Throws Error (refused) unless `usage` has that GPU. A process that was checkpointed on one whose
/// free memory cannot be read could never be resumed safely.
void require_readable(const std::string& uuid, std::span<const GpuUsage> usage);

/// Nothing tells which GPU the process uses, and a restore there could not be checked for room.
Error may_use_unreadable_gpu(pid_t pid, std::string_view advice);

/// For the driver's share of that process. Throws OutOfMemory.
void require_host_room(pid_t pid, std::uint64_t bytes);

inline constexpr std::string_view kStillSuspended = "It is still suspended, and nothing is lost.";

OutOfMemory no_room_to_resume(const std::string& device, std::uint64_t needed, std::uint64_t free);

}  // namespace vramp::detail
