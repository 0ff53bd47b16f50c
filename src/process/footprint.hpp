#pragma once

#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "device/gpu_usage.hpp"
#include "process/process_handle.hpp"
#include "share/keeper_directory.hpp"

namespace vramp::detail {

/// What a process had just before its checkpoint. Afterwards the driver does not tell, and
/// restoring it without that much room would lose it.
struct Footprint {
  struct OnGpu {
    std::string uuid;
    std::uint64_t bytes = 0;
    std::uint64_t free_beside = 0;  ///< What was free while it ran.

    static auto fields(auto& self) { return std::tie(self.uuid, self.bytes, self.free_beside); }
  };

  std::vector<OnGpu> gpus;  ///< Empty if the driver did not list the process.
  std::uint64_t private_bytes = 0;

  static auto fields(auto& self) { return std::tie(self.gpus, self.private_bytes); }

  static Footprint measure(const ProcessHandle& process, std::span<const GpuUsage> usage);
  [[nodiscard]] std::uint64_t gpu_bytes() const;
};

/// These keep one for each suspended process, in the keeper's directory. One that is missing or
/// damaged reads as empty. Saving also removes those of processes that have gone.
void save_footprint(const KeeperDirectory& directory, const ProcessHandle& process,
                    const Footprint& footprint);
Footprint load_footprint(const KeeperDirectory& directory, const ProcessHandle& process);
void remove_footprint(const KeeperDirectory& directory, const ProcessHandle& process) noexcept;

struct Checkpointed {
  Footprint footprint;
  std::uint64_t private_bytes = 0;  ///< Now, with what came from the GPU.
};

/// The free memory that each GPU must have before they are restored, by UUID. It includes a margin,
/// but never so much that the GPU which held them could not pass. Pure.
std::map<std::string, std::uint64_t> room_needed(std::span<const Checkpointed> processes,
                                                 std::span<const GpuUsage> usage);

}  // namespace vramp::detail
