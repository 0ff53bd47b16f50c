#include "saving/held_files.hpp"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "base/replacement.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "saving/checksums.hpp"

namespace vramp::detail {
namespace {

/// To the position of `target`.
void copy_part(const Descriptor& source, FilePart part, const Descriptor& target,
               const std::string& name) {
  auto offset = static_cast<off_t>(part.offset);
  for (std::uint64_t left = part.bytes; left > 0;) {
    const ssize_t count = sendfile(target.get(), source.get(), &offset, left);
    if (count <= 0) throw system_error(count < 0 ? errno : ENODATA, "copy", name);
    left -= static_cast<std::uint64_t>(count);
  }
}

void unpack_file(const HeldFile& file, const std::string& stored, const Descriptor& target) {
  const Descriptor source = Descriptor::open(stored, O_RDONLY);
  for (std::uint64_t done = 0; const auto [offset, bytes] : file.parts) {
    lseek(target.get(), static_cast<off_t>(offset), SEEK_SET);
    copy_part(source, {done, bytes}, target, file.path);
    done += bytes;
  }
}

void give_to_owner(const Descriptor& file, const Ownership& ownership, const std::string& path) {
  if (fchown(file.get(), ownership.user, ownership.group) != 0 ||
      fchmod(file.get(), ownership.mode) != 0)
    throw system_error(errno, "set the owner of", path);
}

/// In a folder that anybody can write to, another user may have put something there first.
bool is_there(const std::string& path, const Ownership& ownership) {
  struct stat found{};
  if (lstat(path.c_str(), &found) != 0) return false;
  if (found.st_uid == ownership.user) return true;
  throw Error(Errc::refused, path, text("{} now belongs to another user", quote(path)));
}

void put_back(const HeldFile& file, const std::string& stored, DisplacedFiles& displaced) {
  if (is_there(file.path, file.ownership)) {
    if (file.returns == HeldFile::Return::if_missing) return;
    // Other processes may have locks on a file that is the same, as on the keeper's.
    const auto both = check_files(std::array{stored, file.path}, {});
    if (both[0].stamp.bytes == both[1].stamp.bytes && both[0].checksum == both[1].checksum) return;
    displaced.add(file.path);
  }
  Replacement replacement(file.path, file.bytes);
  give_to_owner(replacement.descriptor(), file.ownership, file.path);
  unpack_file(file, stored, replacement.descriptor());
  replacement.commit(Replacement::Sync::no);
}

Descriptor return_file(const HeldFile& file, const std::string& stored, DisplacedFiles& displaced) {
  if (file.returns == HeldFile::Return::in_image) return Descriptor::open(stored, O_RDONLY);
  if (file.returns == HeldFile::Return::in_memory) {
    const std::string name = std::filesystem::path(file.path).filename().native().substr(0, 200);
    Descriptor copy = create_memory_file(name.c_str(), file.bytes);
    unpack_file(file, stored, copy);
    return copy;
  }
  put_back(file, stored, displaced);
  return file.criu_id.empty() ? Descriptor() : Descriptor::open(file.path, O_RDWR | O_NOFOLLOW);
}

}  // namespace

std::vector<HeldFile> hold_files(const std::vector<TreeFiles::Held>& files,
                                 const std::filesystem::path& state) {
  std::vector<HeldFile> held;
  for (const auto& [found, source] : files) {
    HeldFile& file = held.emplace_back(found);
    if (file.returns == HeldFile::Return::in_image) {
      file.stored_as = std::filesystem::path(file.path).filename();
      continue;
    }
    file.stored_as = text("held-{}", held.size());
    const Descriptor from = Descriptor::open(source, O_RDONLY);
    const Descriptor to = Descriptor::open(state / file.stored_as, O_WRONLY | O_CREAT | O_EXCL);
    for (const FilePart part : file.parts) copy_part(from, part, to, file.path);
  }
  return held;
}

DisplacedFiles::~DisplacedFiles() {
  for (const auto& [path, second] : second_names_) {
    // Renaming leaves both names if the file has not been replaced yet.
    if (rename(second.c_str(), path.c_str()) == 0) unlink(second.c_str());
  }
}

void DisplacedFiles::add(const std::string& path) {
  for (int number = 1; !second_names_.contains(path); ++number) {
    const std::string second = text("{}.before-restore-{}", path, number);
    if (link(path.c_str(), second.c_str()) == 0) {
      second_names_[path] = second;
    } else if (errno != EEXIST) {
      throw system_error(errno, "keep the newer contents of", path);
    }
  }
}

std::map<std::string, std::string> DisplacedFiles::commit() {
  std::erase_if(second_names_, [](const auto& names) {
    return names.first.starts_with("/dev/shm/") && unlink(names.second.c_str()) == 0;
  });
  return std::exchange(second_names_, {});
}

std::map<std::string, Descriptor> return_files(const ImageManifest& manifest,
                                               const std::filesystem::path& state,
                                               DisplacedFiles& displaced) {
  for (const auto& [path, ownership, is_pipe] : manifest.held_folders) {
    if (is_there(path, ownership)) continue;
    if ((is_pipe ? mkfifo : mkdir)(path.c_str(), 0700) != 0)
      throw system_error(errno, "make", path);
    give_to_owner(Descriptor::open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK), ownership, path);
  }
  std::map<std::string, Descriptor> for_criu;
  for (const HeldFile& file : manifest.held_files) {
    if (Descriptor returned = return_file(file, state / file.stored_as, displaced))
      for_criu[file.criu_id] = std::move(returned);
  }
  return for_criu;
}

}  // namespace vramp::detail
