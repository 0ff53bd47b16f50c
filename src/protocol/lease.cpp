#include "protocol/lease.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <set>

#include "base/log.hpp"
#include "base/mutex.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"

namespace vramp::detail {

namespace {

struct Leased {
  Mutex mutex;
  std::multiset<std::uint64_t> ids GUARDED_BY(mutex);
};

}  // namespace

std::vector<std::uint64_t> leased_storages() {
  auto& leased = process_local<Leased>();
  const MutexLock lock(leased.mutex);
  return {leased.ids.begin(), leased.ids.end()};
}

Lease::Lease(KeeperConnection connection, BundleRecord bundle, std::vector<Descriptor> descriptors)
    : connection_(std::move(connection)),
      bundle_(std::move(bundle)),
      descriptors_(std::move(descriptors)),
      wake_(eventfd(0, EFD_CLOEXEC)) {
  if (!wake_) throw system_error(errno, "attach to", bundle_.name);
  connection_.start_only_successors();
  watcher_ = std::make_unique<std::thread>(start_thread("vramp-lease", [this] { watch(); }));
  auto& leased = process_local<Leased>();
  const MutexLock lock(leased.mutex);
  leased.ids.insert(bundle_.storage.id);
}

Lease::~Lease() {
  if (guard_.inherited()) {
    // The thread is the parent's. Here it can be neither joined nor detached, so nor destroyed.
    std::ignore = watcher_.release();
    return;
  }
  ending_ = true;
  eventfd_write(wake_.get(), 1);
  watcher_->join();
  auto& leased = process_local<Leased>();
  const MutexLock lock(leased.mutex);
  leased.ids.extract(bundle_.storage.id);
}

void Lease::watch() noexcept {
  for (bool wanted = true; wanted;) {
    try {
      wanted = await_keepers_death() && !descriptors_.empty() && hand_over();
    } catch (const std::exception& error) {
      log(text("cannot hand {} to the next keeper yet: {}", quote(bundle_.name), error.what()));
      connection_.hang_up();
      wanted = wait_unless_ending(-1, 1000);
    }
  }
  retired_ = true;
  connection_.hang_up();
}

/// False if the lease ends first.
bool Lease::await_keepers_death() {
  if (!connection_.socket()) return true;
  while (wait_unless_ending(connection_.socket().get(), -1)) {
    const auto notice = connection_.receive({});
    if (!notice) return true;
    if (std::holds_alternative<Retired>(notice->message)) retired_ = true;
  }
  return false;
}

/// False if the lease ends first.
bool Lease::hand_over() {
  const auto reply = connection_.request(StorageHandover{bundle_}, descriptors_,
                                         Deadline().or_when([this] { return ending_.load(); }));
  if (!reply || std::holds_alternative<Retired>(reply->message)) retired_ = true;
  // No keeper is started for memory that has no name, but a later one should count it.
  return reply || wait_unless_ending(-1, 1000);
}

bool Lease::wait_unless_ending(int fd, int timeout_ms) {
  std::array<pollfd, 2> watched{{{fd, POLLIN, 0}, {wake_.get(), POLLIN, 0}}};
  retry_on_signal([&] { return poll(watched.data(), watched.size(), timeout_ms); });
  return !ending_;
}

}  // namespace vramp::detail
