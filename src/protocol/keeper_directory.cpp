#include "protocol/keeper_directory.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/resources.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

void require_owned(const struct stat& status, const std::filesystem::path& path) {
  if (status.st_uid == geteuid()) return;
  throw Error(Errc::keeper_failure, path,
              text("the keeper's directory {} belongs to user {}, and this is user {}",
                   quote(path.native()), status.st_uid, geteuid()),
              text("A keeper serves one user. To share its GPUs from a container, run that as user "
                   "{} (`docker run --user {}`), without a mapping of user ids. Otherwise set "
                   "VRAMP_DIR to a directory of your own.",
                   status.st_uid, status.st_uid));
}

void require_private(const Descriptor& directory, const std::filesystem::path& path) {
  // In /tmp, a link could be another user's, pointing at some directory of ours.
  struct stat status{};
  if (lstat(path.c_str(), &status) == 0 && status.st_uid != 0) require_owned(status, path);

  // Emptiness is judged first: whoever fills the directory has made it private before.
  std::error_code unreadable;
  const bool empty = std::filesystem::is_empty(directory.self_path(), unreadable);
  if (fstat(directory.get(), &status) != 0) throw system_error(errno, "examine", path.native());
  require_owned(status, path);
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) == 0) return;
  const bool made_for_us = empty && (status.st_mode & S_ISVTX) == 0;
  if (made_for_us && fchmod(directory.get(), S_IRWXU) == 0) return;
  throw Error(Errc::keeper_failure, path,
              text("the keeper's directory {} is open to other users", quote(path.native())),
              "Run `chmod 700` on it, or set VRAMP_DIR to a new directory.");
}

}  // namespace

KeeperDirectory::KeeperDirectory(std::filesystem::path path, Descriptor directory)
    : path_(std::move(path)), directory_(std::move(directory)) {}

std::optional<KeeperDirectory> KeeperDirectory::open(const std::filesystem::path& path) {
  Descriptor directory(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!directory && errno == ENOENT) return std::nullopt;
  if (!directory) {
    const int error_number = errno;
    if (struct stat status{}; stat(path.c_str(), &status) == 0) require_owned(status, path);
    throw system_error(error_number, "open the keeper's directory", path.native());
  }
  require_private(directory, path);
  return KeeperDirectory(path, std::move(directory));
}

KeeperDirectory KeeperDirectory::create(const std::filesystem::path& path) {
  std::error_code reported_by_mkdir;
  std::filesystem::create_directories((path / "").parent_path().parent_path(), reported_by_mkdir);
  const bool exists = mkdir(path.c_str(), S_IRWXU) == 0 || errno == EEXIST;
  auto opened = exists ? open(path) : std::nullopt;
  if (!opened) throw system_error(errno, "create the keeper's directory", path.native());
  return std::move(*opened);
}

bool KeeperDirectory::has_ledger() const {
  std::error_code absent;
  return !std::filesystem::is_empty(ledger(), absent) && !absent;
}

std::filesystem::path KeeperDirectory::of_this_namespace(const char* name) const {
  return entry(text("{}-{}", name, own_pid_namespace()).c_str());
}

std::filesystem::path KeeperDirectory::entry(const char* name) const {
  return directory_.self_path() / name;
}

}  // namespace vramp::detail
