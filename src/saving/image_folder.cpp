#include "saving/image_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/record.hpp"
#include "base/replacement.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "device/waiting.hpp"
#include "saving/checksums.hpp"

namespace vramp::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kManifestName = "vramp-image";
constexpr std::string_view kStatePrefix = "vramp-state-";

std::string checksum_in_digits(std::string_view bytes) {
  return text("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

Error damaged(const fs::path& path, std::string_view how) {
  return {Errc::invalid_file, path, text("the image is damaged: {} {}", quote(path.native()), how)};
}

/// Whoever can change an image can run code as the user who restores it.
void require_private(const fs::path& path) {
  struct stat file{};
  if (lstat(path.c_str(), &file) != 0) throw damaged(path, "is missing");
  if (file.st_uid == geteuid() && (file.st_mode & (S_IWGRP | S_IWOTH)) == 0) return;
  throw Error(Errc::refused, path,
              text("another user {} {}", file.st_uid != geteuid() ? "owns" : "can write to",
                   quote(path.native())),
              "An image holds secrets and code, so it must be its user's alone.");
}

void sync_to_disk(const Descriptor& file, const fs::path& path) {
  if (fsync(file.get()) != 0) throw system_error(errno, "write to", path);
}

}  // namespace

ImageFolder ImageFolder::for_saving(const fs::path& path, const Deadline& deadline) {
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST)
    throw system_error(errno, "make the folder", path);
  return {path, Use::saving, deadline};
}

ImageFolder ImageFolder::for_restoring(const fs::path& path) { return {path, Use::restoring, {}}; }

ImageFolder::ImageFolder(const fs::path& path, Use use, const Deadline& deadline)
    : path_(existing_folder(path)), folder_(Descriptor::open(path_, O_RDONLY)), use_(use) {
  require_private(path_);
  const int lock = use == Use::saving ? LOCK_EX : LOCK_SH;
  poll_until([&] { return flock(folder_.get(), lock | LOCK_NB) == 0 || errno != EWOULDBLOCK; },
             "another command that uses the image", deadline);
  if (use == Use::restoring) {
    manifest_ = read_manifest();
    return;
  }
  // A save that was killed has left its state. All stay beside a manifest that cannot be read.
  failure_of(
      [&] { remove_other_states(fs::exists(path_ / kManifestName) ? read_manifest().state : ""); });
  manifest_.state = text("{}{:016x}", kStatePrefix, unpredictable_number());
  if (mkdir(state().c_str(), 0700) != 0) throw system_error(errno, "make the folder", state());
}

ImageFolder::~ImageFolder() {
  std::error_code left;
  if (use_ == Use::saving && !is_committed_) fs::remove_all(state(), left);
}

void ImageFolder::remove_other_states(const std::string& kept) const noexcept {
  failure_of([&] {
    for (const auto& entry : fs::directory_iterator(path_)) {
      const std::string name = entry.path().filename();
      if (name.starts_with(kStatePrefix) && name != kept) fs::remove_all(entry);
    }
  });
}

ImageManifest ImageFolder::read_manifest() const {
  const fs::path path = path_ / kManifestName;
  if (!fs::exists(path)) {
    throw Error(Errc::not_found, path_, text("{} has no image", quote(path_.native())),
                "`vramp save` makes one.");
  }
  require_private(path);
  const std::string bytes = read_to_end(Descriptor::open(path, O_RDONLY).get(), path);
  const std::string_view record =
      std::string_view(bytes).substr(0, std::max<std::size_t>(bytes.size(), 16) - 16);
  const auto manifest = decode_record<ImageManifest>(record);
  if (!manifest || !bytes.ends_with(checksum_in_digits(record)))
    throw damaged(path, "cannot be read");
  if (manifest->version > kImageVersion) {
    throw Error(Errc::invalid_file, path,
                text("the image is of format {}, and this vramp reads up to {}", manifest->version,
                     kImageVersion),
                "Upgrade vramp.");
  }
  require_private(path_ / manifest->state);
  for (const auto& entry : fs::directory_iterator(path_ / manifest->state))
    require_private(entry.path());
  return *manifest;
}

void ImageFolder::start_writing() const noexcept {
  failure_of([&] {
    for (const auto& entry : fs::directory_iterator(state())) {
      if (fs::is_regular_file(entry.symlink_status()))
        sync_file_range(Descriptor::open(entry, O_RDONLY).get(), 0, 0, SYNC_FILE_RANGE_WRITE);
    }
  });
}

void ImageFolder::commit(const Deadline& deadline) {
  std::vector<std::string> paths;
  for (const auto& entry : fs::directory_iterator(state())) {
    fs::permissions(entry, fs::perms::owner_read | fs::perms::owner_write);
    paths.push_back(entry.path());
  }
  manifest_.contents = check_files(paths, deadline);
  for (CheckedFile& file : manifest_.contents) {
    sync_to_disk(Descriptor::open(file.path, O_RDONLY), file.path);
    file.path = fs::path(file.path).filename();
  }
  sync_to_disk(Descriptor::open(state(), O_RDONLY), state());
  sync_to_disk(folder_, path_);

  std::string bytes = encode_record(manifest_);
  bytes += checksum_in_digits(bytes);
  Replacement file(path_ / kManifestName, bytes.size());
  fchmod(file.descriptor().get(), 0600);
  write_all(file.descriptor().get(), bytes_of(bytes), path_ / kManifestName);
  deadline.check("the save");
  // A failure from here on may have replaced the manifest, so both states stay until the next save.
  is_committed_ = true;
  file.commit(Replacement::Sync::yes);
  remove_other_states(manifest_.state);
}

void ImageFolder::verify() const {
  std::vector<std::string> paths;
  for (const CheckedFile& file : manifest_.contents)
    require_private(paths.emplace_back(state() / file.path));
  const std::vector<CheckedFile> found = check_files(paths, {});
  for (std::size_t i = 0; i < found.size(); ++i) {
    const CheckedFile& saved = manifest_.contents[i];
    if (found[i].stamp.bytes != saved.stamp.bytes || found[i].checksum != saved.checksum)
      throw damaged(paths[i], "is not as it was saved");
  }
}

}  // namespace vramp::detail
