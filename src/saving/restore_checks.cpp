#include "saving/restore_checks.hpp"

#include <algorithm>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/discovery.hpp"
#include "saving/checksums.hpp"

namespace vramp::detail {

GpuMoves match_gpus(const GpuInventory& saved, const GpuInventory& present) {
  if (saved.driver != present.driver) {
    throw Error(Errc::refused, "driver",
                text("it was saved with NVIDIA's driver {}, and this machine has {}", saved.driver,
                     present.driver),
                "Start the program afresh, and save it again.");
  }
  GpuMoves moves;
  std::vector<GpuModel> spare = present.gpus;
  std::vector<GpuModel> missing;
  for (const GpuModel& gpu : saved.gpus) {
    if (std::erase(spare, gpu) == 0) missing.push_back(gpu);
    moves[gpu.uuid] = gpu.uuid;
  }
  for (const GpuModel& gpu : missing) {
    const auto twin = std::ranges::find(spare, gpu.model, &GpuModel::model);
    if (twin == spare.end()) {
      throw Error(Errc::no_device, gpu.uuid,
                  text("it was saved on a machine with {}, and this one has {}", quote(gpu.model),
                       spare.empty() ? "fewer GPUs" : quote(spare.front().model)));
    }
    moves[gpu.uuid] = twin->uuid;
    spare.erase(twin);
  }
  return missing.empty() ? GpuMoves() : moves;
}

void require_unchanged(const std::vector<CheckedFile>& dependencies) {
  const auto changed = [](const CheckedFile& file, std::string_view how) {
    return Error(Errc::file_changed, file.path,
                 text("it needs {}, which {}", quote(file.path), how),
                 "Put that file back as it was, or start the program afresh.");
  };
  std::vector<const CheckedFile*> in_doubt;
  std::vector<std::string> paths;
  for (const CheckedFile& file : dependencies) {
    if (!std::filesystem::exists(file.path)) throw changed(file, "is missing");
    FileStamp stamp = SourceFile(file.path).stamp();
    stamp.device = file.stamp.device;  // A boot may number the disks anew.
    if (stamp.bytes != file.stamp.bytes) throw changed(file, "has changed");
    if (stamp == file.stamp) continue;
    in_doubt.push_back(&file);
    paths.push_back(file.path);
  }
  for (std::size_t i = 0; const CheckedFile& found : check_files(paths, {})) {
    if (found.checksum != in_doubt[i++]->checksum) throw changed(found, "has changed");
  }
}

std::optional<RoomClaim> claim_room_for(const std::vector<SavedMember>& members) {
  Want want{.patience_ms = 30'000};
  for (const SavedMember& member : members) {
    for (const auto& [uuid, bytes] : member.regions)
      want.bytes[uuid] += static_cast<std::int64_t>(bytes);
    for (const Footprint::OnGpu& gpu : member.footprint.gpus) {
      want.bytes[gpu.uuid] += static_cast<std::int64_t>(gpu.bytes);
      want.margin[gpu.uuid] = static_cast<std::int64_t>(std::min(kRestoreMargin, gpu.margin_limit));
    }
  }
  if (want.bytes.empty()) return std::nullopt;
  try {
    std::optional claim = RoomClaim::for_one_off("restoring an image", want, {});
    for (const GpuUsage& gpu : read_gpu_usage()) {
      const auto needed = static_cast<std::uint64_t>(bytes_on(want.bytes, gpu.uuid) +
                                                     bytes_on(want.margin, gpu.uuid));
      if (needed > gpu.memory.free)
        throw OutOfMemory(local_device_name(gpu.uuid), needed, gpu.memory.free);
    }
    return claim;
  } catch (const OutOfMemory& full) {
    throw OutOfMemory(
        full.subject(), full.needed(), full.available(), Limit::device,
        text("it needs {} on {}, and there is room for {}", human_bytes(full.needed()),
             full.subject(), human_bytes(full.available())),
        "Free that much, or use --asleep. `vramp top` shows who has it.");
  }
}

}  // namespace vramp::detail
