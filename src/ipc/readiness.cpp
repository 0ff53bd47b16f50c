#include "ipc/readiness.hpp"

#include <sys/eventfd.h>

#include "base/system_error.hpp"
#include "base/thread.hpp"

namespace vramp::detail {

Readiness::Readiness(Bell& bell, Waiting waiting, std::function<bool()> ready)
    : bell_(bell), waiting_(waiting), ready_(std::move(ready)) {}

Readiness::~Readiness() {
  if (guard_.inherited()) std::ignore = listener_.release();
  if (!listener_ || !started_) return;
  MutexLock lock(listener_->mutex);
  ending_ = true;
  lock.unlock();
  listener_->lowered.notify_one();
  bell_.ring();
  listener_->thread.join();
}

int Readiness::descriptor() {
  guard_.check(waiting_.subject);
  const MutexLock lock(listener_->mutex);
  if (started_) return flag_.get();
  listener_->raised = ready_();
  flag_ = Descriptor(eventfd(listener_->raised ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!flag_) throw system_error(errno, "make a descriptor for", std::string(waiting_.subject));
  listener_->thread = start_thread("vramp-ready", [this] { listen(); });
  started_ = true;
  return flag_.get();
}

void Readiness::listen() {
  for (MutexLock lock(listener_->mutex); !ending_;) {
    listener_->lowered.wait(
        lock, [&]() REQUIRES(listener_->mutex) { return !listener_->raised || ending_; });
    lock.unlock();
    bell_.await([&] { return ending_ || ready_(); }, waiting_, {});
    lock.lock();
    listener_->raised = ready_();
    if (listener_->raised) eventfd_write(flag_.get(), 1);
  }
}

void Readiness::lower_unless_ready() {
  const MutexLock lock(listener_->mutex);
  if (!listener_->raised || ready_()) return;
  eventfd_t count = 0;
  eventfd_read(flag_.get(), &count);
  listener_->raised = false;
  listener_->lowered.notify_one();
}

}  // namespace vramp::detail
