#include "suspend/footprint.hpp"

#include <algorithm>

#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "device/discovery.hpp"

namespace vramp::detail {
namespace {

/// A context alone brings several times this to the host.
constexpr std::uint64_t kLeastContext = 64 * kMiB;

}  // namespace

Footprint Footprint::measure(const ProcessHandle& process, std::span<const GpuUsage> usage,
                             const BytesByUuid& parked) {
  Footprint footprint{.gpus = {}, .private_bytes = process.private_bytes()};
  for (const GpuUsage& gpu : usage) {
    const auto listed = gpu.bytes_by_process.find(process.pid());
    if (listed == gpu.bytes_by_process.end()) continue;
    const std::uint64_t just_freed = parked.contains(gpu.uuid) ? parked.at(gpu.uuid) : 0;
    footprint.gpus.push_back(
        {gpu.uuid, listed->second, gpu.memory.free - std::min(gpu.memory.free, just_freed)});
  }
  return footprint;
}

std::uint64_t Footprint::gpu_bytes() const {
  std::uint64_t bytes = 0;
  for (const OnGpu& gpu : gpus) bytes += gpu.bytes;
  return bytes;
}

BytesByUuid room_needed(std::span<const Checkpointed> processes, const BytesByUuid& parked,
                        std::span<const GpuUsage> usage) {
  BytesByUuid needed = parked;
  BytesByUuid margin;
  std::uint64_t on_unknown_gpus = 0;
  for (const auto& [footprint, private_bytes] : processes) {
    for (const Footprint::OnGpu& gpu : footprint.gpus) {
      needed[gpu.uuid] += gpu.bytes;
      std::uint64_t& least = margin.try_emplace(gpu.uuid, kRestoreMargin).first->second;
      least = std::min(least, gpu.margin_limit);
    }
    // Its GPU memory is now host memory, so the growth of that is an estimate.
    const std::uint64_t growth = private_bytes - std::min(private_bytes, footprint.private_bytes);
    if (footprint.gpus.empty() && growth >= kLeastContext)
      on_unknown_gpus += growth + kRestoreMargin;
  }
  for (auto& [uuid, bytes] : needed) bytes += margin[uuid];
  for (const GpuUsage& gpu : on_unknown_gpus > 0 ? usage : std::span<const GpuUsage>()) {
    std::uint64_t& bytes = needed[gpu.uuid];
    bytes = std::max(bytes, std::min(bytes + on_unknown_gpus, gpu.memory.total / 100 * 95));
  }
  return needed;
}

void require_room(const BytesByUuid& needed, std::span<const GpuUsage> usage) {
  for (const auto& [uuid, bytes] : needed) {
    const auto gpu =
        std::find_if(usage.begin(), usage.end(),
                     [&, &uuid = uuid](const GpuUsage& one) { return one.uuid == uuid; });
    const std::uint64_t free = gpu != usage.end() ? gpu->memory.free : 0;
    if (bytes > free) throw no_room_to_resume(local_device_name(uuid), bytes, free);
  }
}

void require_readable(const std::string& uuid, std::span<const GpuUsage> usage) {
  if (std::ranges::any_of(usage, [&](const GpuUsage& gpu) { return gpu.uuid == uuid; })) return;
  throw Error(Errc::refused, uuid,
              text("NVML may not read the free memory of {}, so a resume could not be made safe",
                   local_device_name(uuid)),
              "Nothing has changed. See what `nvidia-smi` says, or use --keep-context.");
}

Error may_use_unreadable_gpu(pid_t pid, std::string_view advice) {
  return {Errc::refused, std::to_string(pid),
          text("process {} may be on a GPU whose free memory NVML may not read", pid),
          text("{} See what `nvidia-smi` says.", advice)};
}

void require_host_room(pid_t pid, std::uint64_t bytes) {
  const std::uint64_t free = host_memory("/", std::to_string(pid)).available;
  if (bytes <= free) return;
  throw OutOfMemory("host", bytes, free, Limit::device,
                    text("the driver needs {} of host memory and {} is free", human_bytes(bytes),
                         human_bytes(free)),
                    "Nothing is lost.");
}

OutOfMemory no_room_to_resume(const std::string& device, std::uint64_t needed, std::uint64_t free) {
  return {device,
          needed,
          free,
          Limit::device,
          text("it needs {} on {} and {} is free", human_bytes(needed), device, human_bytes(free)),
          text("{} Free {}, or wait for room with `vramp resume --wait 60s`.", kStillSuspended,
               needed > free ? human_bytes(needed - free) : "a little more")};
}

}  // namespace vramp::detail
