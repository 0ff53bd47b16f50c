#include "vramp/resident.hpp"

#include <algorithm>
#include <thread>

#include "base/failure.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "device/discovery.hpp"
#include "model/conversion.hpp"
#include "model/description.hpp"
#include "model/file_check.hpp"
#include "model/folder.hpp"
#include "model/loader.hpp"
#include "model/publishing.hpp"
#include "model/resident_model.hpp"
#include "protocol/client.hpp"
#include "protocol/remembered.hpp"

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
          .parked = bundle.storage.is_parked};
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

/// The keeper never goes to a server, so it cannot park what came from one.
std::vector<std::string> locations_of(const OpenCheckpoint& checkpoint) {
  if (checkpoint.location.empty()) return {};
  return {checkpoint.location};
}

BundleRecord record_for(const OpenCheckpoint& checkpoint, const std::filesystem::path& path,
                        std::string_view name, const Device& device) {
  BundleRecord record;
  std::string default_name = default_bundle_name(path);
  for (const std::string& part : {checkpoint.reading.variant, checkpoint.reading.dtype})
    default_name += part.empty() ? "" : '-' + printable(part);
  record.name = name.empty() ? default_name : name;
  record.has_default_name = record.name == default_name;
  record.storage.reading = checkpoint.reading;
  record.source = source_of(path);
  record.storage.content = checkpoint.fingerprint();
  record.storage.device_uuid = device.uuid();
  record.storage.bytes = checkpoint.bytes_on_device();
  record.storage.tensors = checkpoint.info.tensors.size();
  record.storage.locations = locations_of(checkpoint);
  return record;
}

/// Reads the files, unless the keeper says that there is no need, and returns whether it did.
bool complete_load(LoadClaim& claim, OpenCheckpoint checkpoint, const std::string& name,
                   Device& device, const LoadOptions& options) {
  if (!claim.has_turn()) return false;
  const bool is_as_stored = checkpoint.reading.dtype.empty();
  const std::size_t bytes = is_as_stored ? region_bytes_for(checkpoint.info.tensors)
                                         : region_bytes_for(checkpoint.tensors_on_device());
  return publish_region(claim, name, bytes, device, options.deadline, [&](std::byte* base) {
    outwait_clock_tick(checkpoint);
    if (!is_as_stored) return read_converted(checkpoint, base, device, options);
    std::vector<TensorInfo> tensors = std::move(checkpoint.info.tensors);
    Layout layout = lay_out(checkpoint, std::move(tensors), base);
    read_ranges(checkpoint, layout.ranges, device, options);
    return std::move(layout.manifest);
  });
}

/// Throws Error (wrong_type) for a shared object.
bool is_parked_bundle(const BundleRecord& found) {
  const Kind kind = found.storage.traits.kind;
  if (kind == Kind::bundle) return found.storage.is_parked;
  throw Error(Errc::wrong_type, found.name,
              text("{} is no bundle, but a shared {}", quote(found.name), to_string(kind)));
}

/// Returns what the name holds afterwards, which another's load may have changed meanwhile.
Attachment wake_once(BundleRecord parked, bool attaches, const Deadline& deadline) {
  const std::string name = parked.name;
  return while_trying(text("cannot wake {}", quote(name)), [&] {
    // A reboot may renumber the disks, so a remembered name takes what its source has now.
    const bool is_remembered = RememberedNames(keeper_directory_setting()).contains(name);
    OpenCheckpoint checkpoint = is_remembered
                                    ? OpenCheckpoint::open(parked.source, parked.storage.reading)
                                    : reopen_files(parked.storage);
    parked.storage.locations = locations_of(checkpoint);
    Device& device = Device::open(parked.storage.device_uuid);
    const bool is_same = !is_remembered || checkpoint.fingerprint() == parked.storage.content;
    if (!is_same) parked = record_for(checkpoint, parked.source, name, device);
    LoadClaim claim({std::move(parked), is_same ? Naming::keep : Naming::replace, attaches},
                    deadline);
    complete_load(claim, std::move(checkpoint), name, device, {.deadline = deadline});
    return std::move(claim).outcome();
  });
}

}  // namespace

std::optional<Bundle> attach_if_resident(const std::filesystem::path& path, const Reading& reading,
                                         Device& device, const Deadline& deadline) {
  return naming_the_model(path, [&]() -> std::optional<Bundle> {
    auto found = request_content(record_for(OpenCheckpoint::open(path, reading), path, {}, device),
                                 deadline);
    if (!found) return std::nullopt;
    return bundle_of(std::move(*found));
  });
}

Attachment attach_again(const BundleRecord& earlier, Device& device) {
  if (auto found = request_content(earlier, {})) return std::move(*found);
  OpenCheckpoint checkpoint = reopen_files(earlier.storage);
  const BundleRecord wanted = record_for(checkpoint, earlier.source, earlier.name, device);
  LoadClaim claim({wanted, Naming::choose, true}, {});
  complete_load(claim, std::move(checkpoint), wanted.name, device, {});
  return std::move(claim).outcome();
}

AttachedModel load_and_attach(const std::filesystem::path& path, const Reading& reading,
                              Device& device, const Deadline& deadline) {
  return naming_the_model(path, [&] {
    OpenCheckpoint checkpoint = OpenCheckpoint::open(path, reading);
    const BundleRecord wanted = record_for(checkpoint, path, {}, device);
    LoadClaim claim({wanted, Naming::choose, true}, deadline);
    const bool was_read =
        complete_load(claim, std::move(checkpoint), wanted.name, device, {.deadline = deadline});
    Attachment attachment = std::move(claim).outcome();
    const std::string name = was_read ? attachment.bundle.name : "";
    return AttachedModel{bundle_of(std::move(attachment)), name};
  });
}

LoadResult load_as(const std::filesystem::path& path, const Reading& reading, std::string_view name,
                   Device& device, const LoadOptions& options, Remember remember) {
  return naming_the_model(path, [&] {
    const bool can_be_remembered = shown_path(path) == path.native();
    if (remember == Remember::yes && !can_be_remembered) {
      throw Error(Errc::invalid_argument, "remember",
                  "an address with a query or a password cannot be remembered");
    }
    OpenCheckpoint checkpoint = OpenCheckpoint::open(path, reading);
    if (!options.tag.empty())
      throw Error(Errc::invalid_argument, options.tag,
                  "a resident bundle is the keeper's, and cannot have a tag");
    const BundleRecord wanted = record_for(checkpoint, path, name, device);
    LoadClaim claim({wanted}, options.deadline);
    const bool was_read = complete_load(claim, std::move(checkpoint), wanted.name, device, options);
    const BundleRecord loaded = std::move(claim).outcome().bundle;
    const RememberedNames remembered(keeper_directory_setting());
    if (!can_be_remembered) remembered.forget(loaded.name);
    if (remember == Remember::yes || remembered.contains(loaded.name))
      while_trying("it is resident, but is not remembered", [&] { remembered.remember(loaded); });
    return LoadResult{describe(loaded), !was_read};
  });
}

}  // namespace detail

LoadResult load(const std::filesystem::path& path, std::string_view name, Device& device,
                const LoadOptions& options) {
  return detail::load_as(path, {}, name, device, options, detail::Remember::if_it_was);
}

Bundle attach(std::string_view name, const Deadline& deadline) {
  detail::Attachment found = detail::request_attachment(std::string(name), deadline);
  while (detail::is_parked_bundle(found.bundle))
    found = detail::wake_once(found.bundle, true, deadline);
  return detail::bundle_of(std::move(found));
}

std::vector<BundleInfo> list_bundles(const Deadline& deadline) {
  const auto records = detail::request_listing(deadline).bundles;
  std::vector<BundleInfo> bundles(records.size());
  std::transform(records.begin(), records.end(), bundles.begin(),
                 [](const auto& record) { return detail::describe(record); });
  return bundles;
}

BundleInfo park(std::string_view name, const Deadline& deadline) {
  return detail::describe(detail::request_park(std::string(name), deadline));
}

BundleInfo wake(std::string_view name, const Deadline& deadline) {
  detail::BundleRecord bundle = detail::request_description(std::string(name), deadline);
  while (detail::is_parked_bundle(bundle))
    bundle = detail::wake_once(bundle, false, deadline).bundle;
  return detail::describe(bundle);
}

BundleInfo drop(std::string_view name, const Deadline& deadline) {
  return detail::describe(detail::request_drop(std::string(name), deadline));
}

}  // namespace vramp
