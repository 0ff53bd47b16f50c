#include "keeper/file_guard.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>

#include "base/failure.hpp"
#include "base/record.hpp"
#include "base/settings.hpp"
#include "base/socket.hpp"
#include "base/system_error.hpp"
#include "protocol/budget.hpp"
#include "snapshot/guard_protocol.hpp"
#include "snapshot/rescue.hpp"

namespace vramp::detail {
namespace {

/// Elsewhere the file can change without this kernel's knowledge.
bool is_local(const Descriptor& file, const std::string& path) {
  struct statfs disk{};
  if (fstatfs(file.get(), &disk) != 0) throw system_error(errno, "examine", path);
  constexpr std::uint32_t kXfs = 0x58465342;
  constexpr std::uint32_t kZfs = 0x2FC12FC1;
  constexpr std::array<std::uint32_t, 7> kLocal{EXT4_SUPER_MAGIC,
                                                BTRFS_SUPER_MAGIC,
                                                F2FS_SUPER_MAGIC,
                                                TMPFS_MAGIC,
                                                OVERLAYFS_SUPER_MAGIC,
                                                kXfs,
                                                kZfs};
  return std::ranges::count(kLocal, static_cast<std::uint32_t>(disk.f_type)) > 0;
}

void take_lease(const Descriptor& file, const std::string& path) {
  const auto refusal = [&](const char* reason) { return Error(Errc::refused, path, reason); };
  if (!is_local(file, path)) throw refusal("it is not on a local file system");
  if (fcntl(file.get(), F_SETLEASE, F_RDLCK) == 0) return;
  if (errno == EACCES) throw refusal("it belongs to another user");
  if (errno == EAGAIN) throw refusal("it is open for writing");
  throw system_error(errno, "take a lease on", path);
}

std::string spill_folder() {
  Budget budget;
  failure_of([&] {
    if (const auto directory = KeeperDirectory::open(keeper_directory_setting()))
      budget = Budget::read(*directory);
  });
  return budget.spill_folder();
}

/// After this long the kernel lets the writer in anyway.
std::chrono::seconds lease_break_time() {
  int seconds = 45;
  std::ifstream("/proc/sys/fs/lease-break-time") >> seconds;
  return std::chrono::seconds(seconds);
}

}  // namespace

FileGuard::FileGuard(std::filesystem::path path)
    : path_(std::move(path)), file_(Descriptor::open(path_, O_RDONLY | O_NONBLOCK)) {
  // Its clients need it for as long as they live, so the signals that end a session do not end it.
  sigset_t signals;
  sigfillset(&signals);
  sigprocmask(SIG_SETMASK, &signals, nullptr);
  sigemptyset(&signals);
  sigaddset(&signals, SIGIO);
  writer_signal_ = Descriptor(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!writer_signal_) throw system_error(errno, "watch", path_);
  take_lease(file_, path_);
  try {
    listener_ = listen_at(guard_address(file_));
  } catch (const Error& error) {
    if (error.code() != std::errc::address_in_use) throw;
  }
}

void FileGuard::admit_client() {
  Descriptor client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (client && peer_of(client).uid == geteuid() &&
      send_packet(client, encode_record(GuardNotice()), {&file_, 1}) == SocketStatus::done)
    clients_.push_back(std::move(client));
}

// Clients never write, so anything that happens on their sockets means that they have gone.
void FileGuard::await_event(int timeout_ms) {
  std::vector<pollfd> watched{{has_writer_ ? -1 : writer_signal_.get(), POLLIN, 0},
                              {listener_.get(), POLLIN, 0}};
  for (const Descriptor& client : clients_) watched.push_back({client.get(), POLLIN, 0});
  poll(watched.data(), watched.size(), timeout_ms);
  for (std::size_t at = clients_.size(); at-- > 0;) {
    if (watched[2 + at].revents != 0)
      clients_.erase(clients_.begin() + static_cast<std::ptrdiff_t>(at));
  }
  has_writer_ = has_writer_ || watched[0].revents != 0;
  if (watched[1].revents != 0 && !has_writer_) failure_of([&] { admit_client(); });
}

// If there is room nowhere, the writer is held up for as long as the kernel allows, since room may
// appear or the clients may wake.
void FileGuard::rescue() {
  listener_ = {};
  const auto end = Deadline::Clock::now() + lease_break_time();
  for (; !clients_.empty() && Deadline::Clock::now() < end; await_event(500)) {
    const std::string folder = path_.parent_path();
    const Descriptor copy = rescue_copy_of(file_, folder, {spill_folder(), folder, ""});
    if (!copy) continue;
    for (const Descriptor& client : clients_)
      failure_of([&] { send_packet(client, encode_record(GuardNotice()), {&copy, 1}); });
    return;
  }
}

void FileGuard::run() {
  if (!listener_) return;
  await_event(5000);
  while (!clients_.empty() && !has_writer_) await_event(-1);
  rescue();
  fcntl(file_.get(), F_SETLEASE, F_UNLCK);  // A stopped client still shares the lease.
}

}  // namespace vramp::detail
