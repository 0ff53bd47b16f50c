#include "base/replacement.hpp"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "base/random.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kAccessList = "system.posix_acl_access";

/// Copies each extended attribute that this user may set. The access control list is one of them,
/// and it is an error if that cannot be copied.
void copy_attributes(const std::filesystem::path& from, int to) {
  // The folder may have given the new file a list that the old one does not have.
  fremovexattr(to, kAccessList);
  std::string names(XATTR_LIST_MAX, '\0');
  names.resize(static_cast<std::size_t>(
      std::max<ssize_t>(0, listxattr(from.c_str(), names.data(), names.size()))));
  std::string value(XATTR_SIZE_MAX, '\0');
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, '\0');) {
    // Writing to a file takes its capabilities away, and its signatures no longer hold.
    if (name.starts_with("security.") && name != "security.selinux") continue;
    const ssize_t bytes = getxattr(from.c_str(), name.c_str(), value.data(), value.size());
    const bool is_copied = bytes >= 0 && fsetxattr(to, name.c_str(), value.data(),
                                                   static_cast<std::size_t>(bytes), 0) == 0;
    if (!is_copied && name == kAccessList)
      throw system_error(errno, "keep the access control list of", from);
  }
}

/// Only root can give a file to another user, and only a member to a group.
void copy_access(const std::filesystem::path& from, const struct stat& old, int to) {
  copy_attributes(from, to);
  const bool keeps_group = fchown(to, old.st_uid, old.st_gid) == 0 ||
                           fchown(to, static_cast<uid_t>(-1), old.st_gid) == 0;
  mode_t mode = old.st_mode & ACCESSPERMS;
  // The group that the file has instead must not gain what was meant for the old one.
  if (!keeps_group) mode &= ~mode_t{S_IRWXG} | ((mode & S_IRWXO) << 3U);
  fchmod(to, mode);
}

}  // namespace

Replacement::Replacement(std::filesystem::path path, std::uint64_t bytes)
    : path_(std::move(path)),
      folder_(path_.has_parent_path() ? path_.parent_path() : "."),
      draft_(folder_ / text(".vramp-{:016x}", unpredictable_number())),
      file_(open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666)) {
  if (!file_) {
    file_ = Descriptor(open(draft_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
    if (!file_) throw system_error(errno, "make a file in", folder_);
    has_name_ = true;
  }
  try {
    prepare(bytes);
  } catch (...) {
    if (has_name_) unlink(draft_.c_str());
    throw;
  }
}

Replacement::~Replacement() {
  if (has_name_) unlink(draft_.c_str());
}

void Replacement::prepare(std::uint64_t bytes) {
  if (struct stat old{}; stat(path_.c_str(), &old) == 0) {
    if (!S_ISREG(old.st_mode))
      throw Error(Errc::invalid_file, path_,
                  text("{} is not a regular file", quote(path_.native())));
    copy_access(path_, old, file_.get());
  }
  claim_room(file_.get(), bytes, folder_);
}

void Replacement::commit(Sync sync) {
  // Closing a copy makes a network file system report what it could not write.
  const int outcome = sync == Sync::yes ? fsync(file_.get()) : close(dup(file_.get()));
  if (outcome != 0) throw system_error(errno, "write to", path_);
  if (!has_name_ &&
      linkat(AT_FDCWD, file_.self_path().c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) != 0)
    throw system_error(errno, "make a file in", folder_);
  has_name_ = true;
  if (rename(draft_.c_str(), path_.c_str()) != 0) throw system_error(errno, "replace", path_);
  has_name_ = false;
  if (sync == Sync::yes && fsync(Descriptor::open(folder_, O_RDONLY).get()) != 0)
    throw system_error(errno, "write to", folder_);
}

}  // namespace vramp::detail
