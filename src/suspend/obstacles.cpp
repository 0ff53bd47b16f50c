#include "suspend/obstacles.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "device/legacy_ipc.hpp"
#include "device/mappings.hpp"
#include "device/shared_region.hpp"
#include "suspend/peers.hpp"

namespace vramp::detail {
namespace {

bool has_memory_file(const ProcessHandle& process, std::string_view label) {
  return std::ranges::any_of(process.open_files(), [&](const std::string& file) {
    return memory_file_label(file) == label;
  });
}

}  // namespace

void refuse_obstacle(pid_t pid, const ReportedObstacle& obstacle, bool keeps_context) {
  if (obstacle.what.empty() || (keeps_context && obstacle.allows_keep_context)) return;
  std::string advice = "Nothing has changed.";
  if (!obstacle.remedy.empty()) advice += " " + obstacle.remedy;
  if (obstacle.allows_keep_context)
    advice += " With --keep-context it can be suspended, and that memory stays on the GPU.";
  throw Error(Errc::refused, std::to_string(pid),
              text("process {} uses {}, which would not survive", pid, obstacle.what), advice);
}

void refuse_ties_to_peers(const ProcessHandle& process) {
  const auto refuse = [&](std::string what, std::string remedy = "") {
    refuse_obstacle(process.pid(), {std::move(what), std::move(remedy)}, false);
  };
  for (const std::string& file : process.open_files()) {
    if (file.starts_with("/dev/infiniband/"))
      refuse("RDMA", "If NCCL's ranks are all on this host, set NCCL_IB_DISABLE=1.");
    if (file.starts_with("/dev/nvidia-fs")) refuse("GPUDirect Storage");
    if (memory_file_label(file) == kLegacyIpcLabel)
      refuse("a published allocation, by a legacy CUDA IPC handle");
    if (file == "/dev/gdrdrv") refuse("GDRCopy");
  }
  if (const auto host = uses_nccl(process) ? peer_on_another_host(process) : std::nullopt)
    refuse(text("NCCL with a rank on {}", *host), "A group must be on one host.");
}

void refuse_handed_memory(const ProcessHandle& process) {
  if (!has_memory_file(process, kHandedMemoryLabel)) return;
  throw Error(Errc::refused, std::to_string(process.pid()),
              text("process {} has memory from vramp's worker, and the driver alone could never "
                   "restore it",
                   process.pid()),
              "Unlock it, and use `vramp suspend`.");
}

void refuse_ranks_and_sharers(const ProcessHandle& process) {
  const std::string remedy = "vramp can suspend that only in a running process under `vramp run`.";
  if (uses_nccl(process)) refuse_obstacle(process.pid(), {"NCCL", remedy}, false);
  if (has_shares(process))
    refuse_obstacle(process.pid(), {"memory that it shares with another process", remedy}, false);
}

void refuse_shared_regions(const ProcessHandle& process) {
  if (!has_memory_file(process, kSharedGpuMemoryLabel)) return;
  throw Error(Errc::refused, std::to_string(process.pid()),
              text("process {} has a resident bundle, a shared buffer or a channel on the GPU, "
                   "and the driver could never restore it",
                   process.pid()),
              "Start it with `vramp run`, or have it let go of that first.");
}

}  // namespace vramp::detail
