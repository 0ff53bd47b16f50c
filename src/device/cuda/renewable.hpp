#pragma once

#include <atomic>

#include "base/mutex.hpp"
#include "device/cuda/driver.hpp"

namespace vramp::detail {

/// Owns a stream, an event or a module. A reset of the context destroys those, so this makes
/// another when it is next needed. The reset also ended all queued work, so a new stream or event,
/// which counts as finished, tells the truth. Thread-safe.
template <class Handle>
class Renewable {
 public:
  using Make = Handle (*)(Context&);
  using Destroy = CUresult (*Driver::*)(Handle);

  Renewable(Context& context, Make make, Destroy destroy)
      : context_(context),
        make_(make),
        destroy_(destroy),
        handle_(make(context)),
        generation_(context.generation()) {}
  Renewable(const Renewable&) = delete;
  Renewable& operator=(const Renewable&) = delete;

  ~Renewable() {
    if (generation_ == context_.generation()) context_.release(destroy_, handle_.load());
  }

  /// Throws what `make` does.
  Handle get() {
    const std::uint64_t now = context_.generation();
    if (generation_ == now) return handle_;
    const GatePass pass;  // First, so that no thread waits at the gate with the lock.
    const MutexLock lock(renewing_);
    if (generation_ != now) handle_ = make_(context_);
    generation_ = now;
    return handle_;
  }

 private:
  Context& context_;
  Make make_;
  Destroy destroy_;
  Mutex renewing_;  // It lets one thread change the two below, which all read without it.
  std::atomic<Handle> handle_;
  std::atomic<std::uint64_t> generation_;
};

}  // namespace vramp::detail
