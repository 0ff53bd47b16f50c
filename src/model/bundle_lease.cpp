#include "model/bundle_lease.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/failure.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "device/mappings.hpp"
#include "model/file_check.hpp"
#include "model/resident_model.hpp"

namespace vramp::detail {
namespace {

using LeasesOnGpus = Guarded<std::vector<std::weak_ptr<BundleLease>>>;

std::vector<std::shared_ptr<BundleLease>> leases_on_gpus() {
  return process_local<LeasesOnGpus>().with([](const auto& all) {
    std::vector<std::shared_ptr<BundleLease>> live;
    for (const auto& lease : all) {
      if (auto held = lease.lock()) live.push_back(std::move(held));
    }
    return live;
  });
}

/// The number stays, since a snapshot's mappings have it too.
void replace_descriptor(int fd, const Descriptor& file) {
  if (dup3(file.get(), fd, O_CLOEXEC) < 0) throw system_error(errno, "replace", "a descriptor");
}

}  // namespace

BundleLease::BundleLease(Attachment attachment, Device& device, std::span<std::byte> addresses)
    : device_(device), addresses_(addresses) {
  const MutexLock lock(mutex_);
  hold(std::move(attachment));
}

std::shared_ptr<BundleLease> BundleLease::take(Attachment attachment, Device& device,
                                               std::span<std::byte> addresses) {
  auto lease = std::make_shared<BundleLease>(std::move(attachment), device, addresses);
  process_local<LeasesOnGpus>().with([&](auto& all) {
    std::erase_if(all, [](const auto& one) { return one.expired(); });
    if (device.kind() == DeviceKind::cuda) all.emplace_back(lease);
  });
  return lease;
}

void BundleLease::hold(Attachment attachment) {
  bundle_ = attachment.bundle;
  lease_ = std::make_unique<Lease>(std::move(attachment.connection), std::move(attachment.bundle),
                                   std::move(attachment.descriptors));
}

std::vector<int> BundleLease::descriptors_of_mappings() const {
  std::vector<int> descriptors;
  for (const Mapping& mapping : usable_mappings()) {
    const std::byte* const start = mapping.addresses.data();
    if (mapping.shared && start >= addresses_.data() &&
        start < addresses_.data() + addresses_.size())
      descriptors.push_back(mapping.shared->get());
  }
  return descriptors;
}

std::vector<std::filesystem::path> BundleLease::find_files() {
  const MutexLock lock(mutex_);
  const OpenCheckpoint checkpoint =
      while_trying(text("cannot refer to the bundle {}", quote(bundle_.name)), [&] {
        mutex_.assume_held();
        return reopen_files(bundle_.storage);
      });
  bundle_.storage.locations = {checkpoint.location};
  std::vector<std::filesystem::path> files;
  if (is_regular_file(checkpoint.location)) files.push_back(checkpoint.location);
  for (const auto& file : checkpoint.files) files.push_back(canonical(file->path()));
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(checkpoint.location, no_folder)) {
    if (entry.path().native().ends_with(".index.json")) files.push_back(canonical(entry.path()));
  }
  return files;
}

void BundleLease::detach() {
  const Descriptor nothing = Descriptor::open("/dev/null", O_RDONLY);
  const MutexLock lock(mutex_);
  lease_ = nullptr;
  for (const int fd : descriptors_of_mappings()) replace_descriptor(fd, nothing);
}

void BundleLease::reattach() {
  const MutexLock lock(mutex_);
  if (lease_) return;
  Attachment attachment = attach_again(bundle_, device_);
  if (attachment.bundle.storage.piece_sizes != bundle_.storage.piece_sizes) {
    throw Error(Errc::refused, bundle_.name,
                text("the bundle {} is now resident in other pieces", quote(bundle_.name)),
                "Drop it, and try again.");
  }
  for (std::size_t next = kFirstPiecePosition; const int fd : descriptors_of_mappings())
    replace_descriptor(fd, attachment.descriptors.at(next++));
  hold(std::move(attachment));
}

std::vector<std::filesystem::path> BundleLease::detach_all() {
  const auto leases = leases_on_gpus();
  std::vector<std::filesystem::path> files;
  std::ptrdiff_t pieces = 0;
  for (const auto& lease : leases) {
    std::ranges::move(lease->find_files(), std::back_inserter(files));
    pieces += std::ssize(lease->descriptors_of_mappings());
  }
  if (pieces != std::ranges::count_if(usable_mappings(),
                                      [](const Mapping& one) { return one.shared != nullptr; })) {
    throw Error(
        Errc::refused, std::to_string(getpid()),
        text("process {} has a shared buffer or a channel on a GPU, which an image cannot hold",
             getpid()));
  }
  for (const auto& lease : leases) lease->detach();
  return files;
}

void BundleLease::trust_files_as_they_are() {
  for (const auto& lease : leases_on_gpus()) {
    const MutexLock lock(lease->mutex_);
    StorageRecord& storage = lease->bundle_.storage;
    storage.content = OpenCheckpoint::open(storage.locations.at(0), storage.reading).fingerprint();
    storage.device_uuid = lease->device_.uuid();
  }
}

void BundleLease::reattach_all() {
  for (const auto& lease : leases_on_gpus()) lease->reattach();
}

}  // namespace vramp::detail
