#include "process/footprint.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/wire.hpp"

namespace vramp::detail {
namespace {

constexpr std::uint32_t kFootprintVersion = 1;
constexpr std::uint64_t kRestoreMargin = 256 * kMiB;

/// A context alone brings several times this to the host.
constexpr std::uint64_t kLeastContext = 64 * kMiB;

std::string footprint_name(pid_t pid, std::uint64_t start_time) {
  return text("{}-{}", pid, start_time);
}

std::filesystem::path footprint_path(const KeeperDirectory& directory,
                                     const ProcessHandle& process) {
  return directory.footprints() / footprint_name(process.pid(), process.start_time());
}

void remove_footprints_of_the_dead(const KeeperDirectory& directory) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(directory.footprints(), ignored)) {
    const std::string name = entry.path().stem();
    const auto pid = static_cast<pid_t>(std::strtol(name.c_str(), nullptr, 10));
    if (name != footprint_name(pid, start_time_of(pid).value_or(0))) unlink(entry.path().c_str());
  }
}

}  // namespace

Footprint Footprint::measure(const ProcessHandle& process, std::span<const GpuUsage> usage) {
  Footprint footprint{.gpus = {}, .private_bytes = process.private_bytes()};
  for (const GpuUsage& gpu : usage) {
    const auto listed = gpu.bytes_by_process.find(process.pid());
    if (listed != gpu.bytes_by_process.end())
      footprint.gpus.push_back({gpu.uuid, listed->second, gpu.memory.free});
  }
  return footprint;
}

std::uint64_t Footprint::gpu_bytes() const {
  std::uint64_t bytes = 0;
  for (const OnGpu& gpu : gpus) bytes += gpu.bytes;
  return bytes;
}

void save_footprint(const KeeperDirectory& directory, const ProcessHandle& process,
                    const Footprint& footprint) {
  std::error_code left_for_open_to_report;
  std::filesystem::create_directory(directory.footprints(), left_for_open_to_report);
  remove_footprints_of_the_dead(directory);
  WireWriter writer;
  writer.put(kFootprintVersion);
  writer.put(footprint);
  // It need not be atomic: the checkpoint comes after it.
  write_all(
      Descriptor::open(footprint_path(directory, process), O_WRONLY | O_CREAT | O_TRUNC).get(),
      bytes_of(writer.bytes()), directory.path());
}

Footprint load_footprint(const KeeperDirectory& directory, const ProcessHandle& process) {
  const Descriptor file(open(footprint_path(directory, process).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return {};
  const std::string bytes = read_to_end(file.get(), directory.path());
  WireReader reader(bytes);
  std::uint32_t version = 0;
  Footprint footprint;
  reader.get(version);
  reader.get(footprint);
  return version == kFootprintVersion && reader.finished() ? footprint : Footprint{};
}

void remove_footprint(const KeeperDirectory& directory, const ProcessHandle& process) noexcept {
  unlink(footprint_path(directory, process).c_str());
}

std::map<std::string, std::uint64_t> room_needed(std::span<const Checkpointed> processes,
                                                 std::span<const GpuUsage> usage) {
  std::map<std::string, std::uint64_t> needed;
  std::map<std::string, std::uint64_t> margin;
  std::uint64_t on_unknown_gpus = 0;
  for (const auto& [footprint, private_bytes] : processes) {
    for (const Footprint::OnGpu& gpu : footprint.gpus) {
      needed[gpu.uuid] += gpu.bytes;
      std::uint64_t& least = margin.try_emplace(gpu.uuid, kRestoreMargin).first->second;
      least = std::min(least, gpu.free_beside);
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

}  // namespace vramp::detail
