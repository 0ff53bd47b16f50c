#include "model/publishing.hpp"

#include <map>

#include "base/mutex.hpp"
#include "base/text.hpp"
#include "device/shared_region.hpp"
#include "model/bundle_lease.hpp"
#include "model/folder.hpp"
#include "model/tensor_memory.hpp"
#include "protocol/room.hpp"
#include "remote/url.hpp"

namespace vramp::detail {
namespace {

class AttachedMemory final : public TensorMemory {
 public:
  AttachedMemory(Region region, Manifest manifest, std::shared_ptr<BundleLease> lease)
      : lease_(std::move(lease)), region_(std::move(region)) {
    end = manifest.size();
    table = std::make_shared<TensorTable>(region_.device(), region_.data(), std::move(manifest));
  }

  [[nodiscard]] bool read_only() const noexcept override { return true; }

 private:
  std::shared_ptr<BundleLease> lease_;  // It outlasts the mapping.
  Region region_;
};

/// So that a process maps each storage once, and counts as one user, however often it attaches.
struct AttachedStorages {
  Mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<const TensorMemory>> by_id GUARDED_BY(mutex);
};

std::shared_ptr<const TensorMemory> map_attachment(Attachment attachment) {
  const BundleRecord bundle = attachment.bundle;
  try {
    Region region = import_region(Device::open(bundle.storage.device_uuid),
                                  std::span(attachment.descriptors).subspan(kFirstPiecePosition),
                                  bundle.storage.piece_sizes, Access::read);
    auto manifest =
        read_manifest(attachment.descriptors[kManifestPosition], region.size(), bundle.name);
    auto lease =
        BundleLease::take(std::move(attachment), region.device(), {region.data(), region.size()});
    return std::make_shared<AttachedMemory>(std::move(region), std::move(manifest),
                                            std::move(lease));
  } catch (Error& error) {
    error.add_context(text("cannot attach {}", quote(bundle.name)));
    throw;
  }
}

}  // namespace

// Links stay, so that the path goes on meaning what the user meant, and so does a ".." after one.
std::string source_of(const std::filesystem::path& path) {
  if (is_url(path.native())) return public_url(path.native());
  std::error_code left_as_it_is;
  std::filesystem::path source;
  for (const auto& part : std::filesystem::absolute(path, left_as_it_is)) {
    if (part == "..") source = std::filesystem::weakly_canonical(source, left_as_it_is);
    source = (source / part).lexically_normal();
  }
  // Such a path as /dev/fd/3 means something else in every process.
  const bool is_private =
      source.native().starts_with("/dev/") || source.native().starts_with("/proc/");
  return is_private ? real_location(path) : source;
}

bool publish_region(LoadClaim& claim, const std::string& name, std::size_t bytes, Device& device,
                    const Deadline& deadline,
                    const std::function<Manifest(std::byte* base)>& fill) {
  // No context exists before this, so loads that only wait take no GPU memory.
  if (!claim.has_turn()) return false;
  auto room = RoomClaim::for_memory("loading " + name, device, bytes, deadline);
  SharedRegion memory = create_shared_region(device, bytes);
  if (room) room->note_taken();
  memory.descriptors.insert(memory.descriptors.begin(), write_manifest(fill(memory.region.data())));
  claim.publish(memory.piece_sizes, memory.descriptors, deadline);
  return true;
}

Bundle bundle_of(Attachment attachment) {
  auto& attached = process_local<AttachedStorages>();
  const MutexLock lock(attached.mutex);
  std::erase_if(attached.by_id, [](const auto& entry) { return entry.second.expired(); });
  auto& known = attached.by_id[attachment.bundle.storage.id];
  auto contents = known.lock();
  if (!contents) known = contents = map_attachment(std::move(attachment));
  return Bundle({std::move(contents)});
}

}  // namespace vramp::detail
