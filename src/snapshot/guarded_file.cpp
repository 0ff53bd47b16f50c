#include "snapshot/guarded_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>

#include "base/detached.hpp"
#include "base/failure.hpp"
#include "base/record.hpp"
#include "base/resources.hpp"
#include "base/settings.hpp"
#include "base/socket.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "snapshot/guard_protocol.hpp"
#include "snapshot/rescue.hpp"

namespace vramp::detail {
namespace {

using namespace std::chrono_literals;

/// Times are coarse, so a second change soon after the first may leave them as they were. On tmpfs
/// a write through a mapping never changes them.
bool is_reliable(const FileStamp& stamp, const Descriptor& file) {
  const auto age = std::chrono::system_clock::now().time_since_epoch() -
                   std::chrono::nanoseconds(stamp.changed_ns);
  struct statfs disk{};
  return age > 2s && fstatfs(file.get(), &disk) == 0 && disk.f_type != TMPFS_MAGIC;
}

/// Closing any descriptor of a file releases all of the process's POSIX locks on it, so this asks
/// through the program's own descriptors. Reading /proc/locks would take 20 ms.
void refuse_if_locked(const std::string& path) {
  struct stat file{};
  if (stat(path.c_str(), &file) != 0) return;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    struct stat open{};
    struct flock lock{};
    lock.l_type = F_WRLCK;
    // The answer is any one lock, which may hide this process's. So every lock counts.
    if (stat(entry.path().c_str(), &open) == 0 && open.st_dev == file.st_dev &&
        open.st_ino == file.st_ino && fcntl(fd, F_OFD_GETLK, &lock) == 0 &&
        lock.l_type != F_UNLCK) {
      throw Error(Errc::refused, path,
                  text("{} is locked, and the program could lose its lock", quote(path)));
    }
  }
}

}  // namespace

std::filesystem::path guard_address(const Descriptor& file) {
  const FileStamp stamp = stamp_of(file, "a guarded file");
  return '\0' + text("vramp-guard-{}-{}-{}", geteuid(), stamp.device, stamp.inode);
}

// A guard that is just leaving closes the connection unanswered.
GuardedFile::State GuardedFile::with_guard(SharedDescriptor file) const {
  const Deadline deadline = Deadline::after(5s);
  const std::string role = text("the guard of {}", quote(path_));
  for (;; deadline.check(role)) {
    Descriptor guard = connect_to(guard_address(*file));
    if (!guard) {
      const std::string complaint = start_detached(
          {std::string(kGuardArgument), std::filesystem::read_symlink(file->self_path())}, role,
          deadline);
      if (!complaint.empty()) throw Error(Errc::refused, path_, complaint);
      continue;
    }
    if (peer_of(guard).uid != geteuid())
      throw Error(Errc::refused, path_, text("another user has taken the socket of {}", role));
    wait_for(guard.get(), POLLIN, deadline, role);
    if (Packet notice; receive_packet(guard, notice) == SocketStatus::done &&
                       decode_record<GuardNotice>(notice.bytes)) {
      Descriptor lease;
      if (shares_lease_ && !notice.descriptors.empty())
        lease = std::move(notice.descriptors.front());
      return {std::move(file), std::make_shared<Descriptor>(std::move(guard)),
              std::make_shared<Descriptor>(std::move(lease))};
    }
  }
}

GuardedFile::GuardedFile(std::string path, SavePurpose purpose)
    : path_(std::move(path)), shares_lease_(purpose == SavePurpose::parking) {
  if (descriptor_allowance() == 0) {
    throw Error(std::make_error_code(std::errc::too_many_files_open), path_,
                text("{} cannot be kept open, since the process is near its limit on open files",
                     quote(path_)));
  }
  refuse_if_locked(path_);
  const auto file = std::make_shared<Descriptor>(duplicate(SourceFile(path_).descriptor(), path_));
  state_.contents = file;
  try {
    state_ = with_guard(file);
  } catch (const std::exception& error) {
    if (!trust_files_setting()) {
      throw Error(Errc::refused, path_,
                  text("{} cannot be protected from writers: {}. `vramp run --trust-files` would "
                       "rely on it anyway",
                       quote(path_), cause_of(error)));
    }
  }
  original_ = {file, stamp_of(*file, path_)};
  if (is_reliable(original_.stamp, *file)) stamp_ = original_.stamp;
  if (!state_.guard) return;
  spare_ = duplicate(file->get(), path_);
  stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!stop_) throw system_error(errno, "watch", path_);
  watcher_ = start_thread("vramp-file", [this] { stay_guarded(); });
}

GuardedFile::~GuardedFile() {
  if (!watcher_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  watcher_.join();
}

GuardedFile::State GuardedFile::state() {
  const MutexLock lock(mutex_);
  return state_;
}

bool GuardedFile::is_intact() {
  const State now = state();
  return now.is_copy || stamp_of(*now.contents, path_) == original_.stamp;
}

void GuardedFile::receive_notice() {
  const MutexLock lock(mutex_);
  if (!state_.guard) return;
  spare_ = {};
  Packet notice;
  if (receive_packet(*state_.guard, notice) == SocketStatus::closed) state_.guard = nullptr;
  if (notice.descriptors.empty()) {
    spare_ = duplicate(state_.contents->get(), path_);
  } else {
    state_ = State::of_copy(std::move(notice.descriptors.front()));
  }
}

// No new guard gets a lease while a writer waits, so each client then makes a copy of its own.
bool GuardedFile::try_rescue_without_guard() {
  const State now = state();
  Descriptor copy;
  failure_of([&] {
    if (fcntl(now.lease->get(), F_GETLEASE) != F_UNLCK || !is_intact()) return;
    const auto folder = std::filesystem::path(path_).parent_path();
    // Several copies at once in host memory could get the processes killed.
    Descriptor made = rescue_copy_of(*now.contents, folder, {folder.native()});
    if (is_intact()) copy = std::move(made);  // The kernel may have let the writer in meanwhile.
  });
  if (!copy) return false;
  const MutexLock lock(mutex_);
  state_ = State::of_copy(std::move(copy));
  return true;
}

// A guard may be killed, for instance together with the service that happened to start it.
void GuardedFile::stay_guarded() {
  for (State now = state(); !now.is_copy; now = state()) {
    const auto failure = failure_of([&] {
      if (now.guard) return;
      now = with_guard(now.contents);
      const MutexLock lock(mutex_);
      state_ = now;
    });
    if (failure && try_rescue_without_guard()) return;
    std::array<pollfd, 2> watched{
        {{stop_.get(), POLLIN, 0}, {failure ? -1 : now.guard->get(), POLLIN, 0}}};
    poll(watched.data(), watched.size(), failure ? 5000 : -1);
    if (watched[0].revents != 0) return;
    failure_of([&] { receive_notice(); });
  }
}

// The copy is sent before a writer is let in. So if none has come by the end of a read, that read
// saw nothing of a writer's.
bool GuardedFile::read(std::span<std::byte> target, std::uint64_t offset) {
  for (;;) {
    const State before = state();
    const bool is_whole = read_at(before.contents->get(), target, offset, path_) == target.size();
    pollfd notice{before.guard ? before.guard->get() : -1, POLLIN, 0};
    if (poll(&notice, 1, 0) != 0) receive_notice();
    if (state().contents == before.contents) return is_whole;
  }
}

}  // namespace vramp::detail
