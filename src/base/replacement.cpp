#include "base/replacement.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/random.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {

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
    fchmod(file_.get(), old.st_mode & ACCESSPERMS);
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
