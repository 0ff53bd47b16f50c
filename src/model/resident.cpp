#include "vramp/resident.hpp"

#include <algorithm>
#include <map>
#include <thread>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/discovery.hpp"
#include "device/shared_region.hpp"
#include "model/description.hpp"
#include "model/folder.hpp"
#include "model/loader.hpp"
#include "model/resident_model.hpp"
#include "model/tensor_memory.hpp"
#include "share/client.hpp"
#include "share/lease.hpp"
#include "share/room.hpp"

namespace vramp {
namespace detail {

BundleInfo describe(const BundleRecord& bundle) {
  return {.name = bundle.name,
          .device = local_device_name(bundle.storage.device_uuid),
          .device_uuid = bundle.storage.device_uuid,
          .source = bundle.source,
          .bytes = bundle.storage.bytes,
          .tensors = bundle.storage.tensors,
          .generation = bundle.generation,
          .users = bundle.users,
          .parked = bundle.storage.is_parked != 0};
}

namespace {

/// File times advance in ticks of up to 10 ms, and a write within the tick of the last one leaves
/// no trace. Reading only after that tick makes sure that any write we miss changes the
/// fingerprint.
void outwait_clock_tick(const OpenCheckpoint& checkpoint) {
  using std::chrono::nanoseconds;
  constexpr nanoseconds kTwoTicks = std::chrono::milliseconds(20);
  nanoseconds newest(0);
  for (const auto& file : checkpoint.files) {
    newest = std::max(newest, nanoseconds(file->stamp().changed_ns));
  }
  const nanoseconds age = std::chrono::system_clock::now().time_since_epoch() - newest;
  if (age > -kTwoTicks) std::this_thread::sleep_for(kTwoTicks - age);
}

std::string source_of(const std::filesystem::path& path) {
  std::error_code stays_empty;
  return std::filesystem::absolute(path, stays_empty).lexically_normal();
}

LoadResult load_resident(OpenCheckpoint checkpoint, const std::filesystem::path& path,
                         std::string_view name, Device& device, const LoadOptions& options) {
  if (!options.tag.empty())
    throw Error(Errc::invalid_argument, options.tag,
                "a resident bundle is the keeper's, and cannot have a tag");

  BundleRecord wanted;
  wanted.name = name.empty() ? default_bundle_name(path) : name;
  wanted.source = source_of(path);
  wanted.storage.content = checkpoint.fingerprint();
  wanted.storage.device_uuid = device.uuid();
  wanted.storage.bytes = checkpoint.info.bytes;
  wanted.storage.tensors = checkpoint.info.tensors.size();

  std::string errand = "loading " + wanted.name;

  // Before any context exists, so that loads which only wait take no GPU memory.
  LoadClaim claim(std::move(wanted), options.deadline);
  if (const auto& resident = claim.resident()) return {describe(*resident), true};

  const std::size_t bytes = region_bytes_for(checkpoint.info.tensors);
  auto room = RoomClaim::for_memory(std::move(errand), device, bytes, options.deadline);
  SharedRegion memory = create_shared_region(device, bytes);
  if (room) room->note_taken();
  outwait_clock_tick(checkpoint);
  std::vector<TensorInfo> tensors = std::move(checkpoint.info.tensors);
  const Layout layout = lay_out(checkpoint, std::move(tensors), memory.region.data());
  read_ranges(checkpoint, layout.ranges, device, options);
  memory.descriptors.insert(memory.descriptors.begin(), write_manifest(layout.manifest));
  return {describe(claim.publish(memory.piece_sizes, memory.descriptors, options.deadline)), false};
}

/// The keeper may park it again, once it has had its time.
Attachment attach_awake(const std::string& name, const Deadline& deadline) {
  for (;;) {
    Attachment attachment = request_attachment(name, deadline);
    const BundleRecord& bundle = attachment.bundle;
    if (const Kind kind = bundle.storage.traits.kind; kind != Kind::bundle)
      throw Error(Errc::wrong_type, name,
                  text("{} is no bundle, but a shared {}", quote(name), to_string(kind)));
    if (bundle.storage.is_parked == 0) return attachment;
    while_trying(text("cannot wake {}", quote(name)), [&] {
      auto checkpoint = OpenCheckpoint::open(bundle.source);
      if (checkpoint.fingerprint() != bundle.storage.content) {
        throw Error(Errc::file_changed, bundle.source,
                    text("{} has changed since it was loaded", quote(bundle.source)),
                    "It stays parked. `vramp load` gives the name to what is there now.");
      }
      load_resident(std::move(checkpoint), bundle.source, name,
                    Device::open(bundle.storage.device_uuid), {.deadline = deadline});
    });
  }
}

class AttachedMemory final : public TensorMemory {
 public:
  AttachedMemory(Region region, Manifest manifest, std::unique_ptr<Lease> lease)
      : lease_(std::move(lease)), region_(std::move(region)) {
    end = manifest.size();
    table = std::make_shared<TensorTable>(region_.device(), region_.data(), std::move(manifest));
  }

  [[nodiscard]] bool read_only() const noexcept override { return true; }

 private:
  std::unique_ptr<Lease> lease_;  // It outlasts the mapping.
  Region region_;
};

/// So that a process maps each storage once, and counts as one user, however often it attaches.
struct AttachedStorages {
  std::mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<const TensorMemory>> by_id;
};

std::shared_ptr<const TensorMemory> map_attachment(Attachment attachment) {
  const BundleRecord& bundle = attachment.bundle;
  try {
    Region region = import_region(Device::open(bundle.storage.device_uuid),
                                  std::span(attachment.descriptors).subspan(kFirstPiecePosition),
                                  bundle.storage.piece_sizes, Access::read);
    auto manifest =
        read_manifest(attachment.descriptors[kManifestPosition], region.size(), bundle.name);
    return std::make_shared<AttachedMemory>(
        std::move(region), std::move(manifest),
        std::make_unique<Lease>(std::move(attachment.connection), bundle,
                                std::move(attachment.descriptors)));
  } catch (Error& error) {
    error.add_context(text("cannot attach {}", quote(bundle.name)));
    throw;
  }
}

Bundle bundle_of(Attachment attachment) {
  auto& attached = process_local<AttachedStorages>();
  const std::scoped_lock lock(attached.mutex);
  std::erase_if(attached.by_id, [](const auto& entry) { return entry.second.expired(); });
  auto& known = attached.by_id[attachment.bundle.storage.id];
  auto contents = known.lock();
  if (!contents) known = contents = map_attachment(std::move(attachment));
  return Bundle({std::move(contents)});
}

StorageRecord storage_for(const OpenCheckpoint& checkpoint, const Device& device) {
  return {.content = checkpoint.fingerprint(), .device_uuid = device.uuid(), .piece_sizes = {}};
}

/// A name can be given to something else at any moment, so what counts is what was attached.
std::optional<Bundle> attach_if_it_has(const std::string& name, const StorageRecord& wanted,
                                       const Deadline& deadline) {
  auto attachment = request_attachment_if_any(name, deadline);
  if (!attachment || !same_content(attachment->bundle.storage, wanted) ||
      attachment->bundle.storage.is_parked != 0)
    return std::nullopt;
  return bundle_of(std::move(*attachment));
}

/// The name of the same files, else that of an earlier version of them, else an unused one.
std::string name_for(const std::filesystem::path& path, const StorageRecord& wanted,
                     const Deadline& deadline) {
  const KeeperListing listing = request_listing(deadline);
  std::map<std::string, bool> is_replaceable;
  for (const BundleRecord& object : listing.objects) is_replaceable[object.name] = false;
  for (const BundleRecord& bundle : listing.bundles) {
    if (same_content(bundle.storage, wanted)) return bundle.name;
    is_replaceable[bundle.name] =
        bundle.source == source_of(path) && bundle.storage.device_uuid == wanted.device_uuid;
  }
  const std::string stem = default_bundle_name(path);
  for (int number = 1;; ++number) {
    std::string name = number == 1 ? stem : text("{}-{}", stem, number);
    const auto found = is_replaceable.find(name);
    if (found == is_replaceable.end() || found->second) return name;
  }
}

}  // namespace

std::optional<Bundle> attach_if_resident(const std::filesystem::path& path, Device& device,
                                         const Deadline& deadline) {
  return naming_the_model(path, [&] {
    const StorageRecord wanted = storage_for(OpenCheckpoint::open(path), device);
    return attach_if_it_has(name_for(path, wanted, deadline), wanted, deadline);
  });
}

Bundle load_and_attach(const std::filesystem::path& path, Device& device,
                       const Deadline& deadline) {
  return naming_the_model(path, [&] {
    for (;;) {
      OpenCheckpoint checkpoint = OpenCheckpoint::open(path);
      const StorageRecord wanted = storage_for(checkpoint, device);
      const std::string name = name_for(path, wanted, deadline);
      if (auto bundle = attach_if_it_has(name, wanted, deadline)) return *bundle;
      load_resident(std::move(checkpoint), path, name, device, {.deadline = deadline});
      if (auto bundle = attach_if_it_has(name, wanted, deadline)) return *bundle;
    }
  });
}

}  // namespace detail

LoadResult load(const std::filesystem::path& path, std::string_view name, Device& device,
                const LoadOptions& options) {
  return detail::naming_the_model(path, [&] {
    return detail::load_resident(detail::OpenCheckpoint::open(path), path, name, device, options);
  });
}

Bundle attach(std::string_view name, const Deadline& deadline) {
  return detail::bundle_of(detail::attach_awake(std::string(name), deadline));
}

std::vector<BundleInfo> list_bundles(const Deadline& deadline) {
  const auto records = detail::request_listing(deadline).bundles;
  std::vector<BundleInfo> bundles(records.size());
  std::transform(records.begin(), records.end(), bundles.begin(), detail::describe);
  return bundles;
}

BundleInfo park(std::string_view name, const Deadline& deadline) {
  return detail::describe(detail::request_park(std::string(name), deadline));
}

BundleInfo wake(std::string_view name, const Deadline& deadline) {
  detail::BundleRecord bundle = detail::attach_awake(std::string(name), deadline).bundle;
  --bundle.users;
  return detail::describe(bundle);
}

BundleInfo drop(std::string_view name, const Deadline& deadline) {
  return detail::describe(detail::request_drop(std::string(name), deadline));
}

}  // namespace vramp
