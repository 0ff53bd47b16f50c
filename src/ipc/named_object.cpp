#include "ipc/named_object.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "device/discovery.hpp"
#include "device/shared_region.hpp"
#include "protocol/room.hpp"
#include "vramp/stream.hpp"

namespace vramp::detail {
namespace {

std::string description_of(const StorageRecord& record) {
  const std::string summary = summary_of(record.traits);
  const Kind kind = record.traits.kind;
  return text("{} {}{}{}", kind == Kind::event ? "an" : "a", to_string(kind),
              summary.empty() ? "" : text(" ({})", summary),
              record.device_uuid == "host" ? "" : " on " + local_device_name(record.device_uuid));
}

Error not_as_expected(const BundleRecord& found, std::string_view expected) {
  return {Errc::wrong_type, found.name,
          text("{} is {}, not {}", quote(found.name), description_of(found.storage), expected)};
}

std::shared_ptr<NamedObject> join_existing(Attachment found, const StorageRecord& wanted,
                                           const CreateOptions& options) {
  const BundleRecord& record = found.bundle;
  if (!options.exist_ok) {
    throw Error(
        Errc::already_exists, record.name,
        text("there is {} named {} already", description_of(record.storage), quote(record.name)),
        "Open it, choose another name, or `vramp drop` it.");
  }
  if (description_of(record.storage) != description_of(wanted) ||
      record.storage.traits.type != wanted.traits.type)
    throw not_as_expected(record, description_of(wanted));
  if (record.storage.traits.tenure != wanted.traits.tenure)
    throw not_as_expected(record, "with the lifetime that was asked for");
  return std::make_shared<NamedObject>(std::move(found), nullptr, NamedObject::Role::creator);
}

/// Adds its pieces to `record` and `descriptors`.
std::shared_ptr<Payload> make_payload(const std::string& name, const Blueprint& blueprint,
                                      const Deadline& deadline, StorageRecord& record,
                                      std::vector<Descriptor>& descriptors) {
  const Kind kind = blueprint.traits.kind;
  if ((kind != Kind::buffer && kind != Kind::channel) || !blueprint.traits.legacy.handle.empty())
    return nullptr;
  const auto room =
      RoomClaim::for_memory("creating " + name, *blueprint.device, blueprint.bytes, deadline);
  SharedRegion memory = create_shared_region(*blueprint.device, blueprint.bytes);
  if (blueprint.device->kind() == DeviceKind::cuda) {
    Stream stream(*blueprint.device);
    stream.fill(memory.region.data(), std::byte{}, memory.region.size());
    stream.synchronize();
  }
  record.piece_sizes = std::move(memory.piece_sizes);
  std::ranges::move(memory.descriptors, std::back_inserter(descriptors));
  return std::make_shared<Payload>(std::move(memory.region));
}

}  // namespace

std::shared_ptr<NamedObject> NamedObject::create(std::string_view name, const Blueprint& blueprint,
                                                 const CreateOptions& options) {
  BundleRecord wanted;
  wanted.name = name;
  wanted.storage.content = text("shared {:x}", unpredictable_number());
  wanted.storage.device_uuid = blueprint.device->uuid();
  wanted.storage.bytes = blueprint.bytes;
  wanted.storage.traits = blueprint.traits;
  if (blueprint.traits.tenure != Tenure::creator)
    wanted.storage.traits.tenure = static_cast<Tenure>(options.lifetime);
  // Asking first spares the memory for a second copy.
  if (auto found = request_attachment_if_any(wanted.name, options.deadline))
    return join_existing(std::move(*found), wanted.storage, options);

  std::vector<Descriptor> descriptors;
  descriptors.push_back(create_memory_file(
      "vramp-control", round_up(sizeof(Control) + blueprint.body_bytes, 64 * kKiB)));
  auto payload = while_trying(text("cannot create {}", quote(name)), [&] {
    return make_payload(wanted.name, blueprint, options.deadline, wanted.storage, descriptors);
  });
  Attachment found = request_offer(wanted, descriptors, options.deadline);
  if (found.bundle.storage.content != wanted.storage.content)
    return join_existing(std::move(found), wanted.storage, options);
  return std::make_shared<NamedObject>(std::move(found), std::move(payload), Role::creator);
}

std::shared_ptr<NamedObject> NamedObject::open(std::string_view name, Kind kind,
                                               const OpenOptions& options) {
  const std::string wanted(name);
  auto found = options.wait ? await_attachment(wanted, options.deadline)
                            : request_attachment_if_any(wanted, options.deadline);
  if (!found) {
    throw Error(Errc::not_found, wanted,
                text("there is no {} named {}", to_string(kind), quote(name)),
                "`vramp ls` lists what there is. Opening can also wait for it.");
  }
  const Traits& traits = found->bundle.storage.traits;
  if (traits.kind != kind)
    throw not_as_expected(found->bundle, text("the {} that was asked for", to_string(kind)));
  if (options.type && *options.type != traits.type)
    throw not_as_expected(found->bundle, text("of {}", to_string(*options.type)));
  return std::make_shared<NamedObject>(std::move(*found), nullptr, Role::user);
}

NamedObject::NamedObject(Attachment attachment, std::shared_ptr<Payload> payload, Role role)
    : record_(std::move(attachment.bundle)),
      title_(text("{} {}", to_string(traits().kind), quote(record_.name))),
      file_(duplicate(attachment.descriptors[kManifestPosition].get(), name())),
      mapping_(nullptr, {file_size(file_.get(), name())}),
      payload_(std::move(payload)) {
  void* mapped = mmap(nullptr, mapping_.get_deleter().bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                      file_.get(), 0);
  if (mapped == MAP_FAILED) throw system_error(errno, "map", name());
  mapping_.reset(static_cast<std::byte*>(mapped));
  std::ignore = body_of(0);

  if (!payload_ && !record().piece_sizes.empty()) {
    const bool read_only = role == Role::user && traits().read_only;
    payload_ = std::make_shared<Payload>(while_trying("cannot open " + title_, [&] {
      return import_region(Device::open(record().device_uuid),
                           std::span(attachment.descriptors).subspan(kFirstPiecePosition),
                           record().piece_sizes, read_only ? Access::read : Access::read_write);
    }));
  }
  if (traits().tenure == Tenure::creator && role == Role::user) attachment.descriptors.clear();
  lease_ = std::make_unique<Lease>(std::move(attachment.connection), record_,
                                   std::move(attachment.descriptors));
}

void NamedObject::Unmap::operator()(std::byte* start) const noexcept { munmap(start, bytes); }

std::byte* NamedObject::body_of(std::size_t bytes) const {
  if (sizeof(Control) + bytes <= mapping_.get_deleter().bytes)
    return mapping_.get() + sizeof(Control);
  throw Error(Errc::keeper_failure, name(), text("{} is malformed", title_));
}

Descriptor NamedObject::open_for_locks() const {
  return Descriptor::open(file_.self_path(), O_RDWR);
}

}  // namespace vramp::detail
