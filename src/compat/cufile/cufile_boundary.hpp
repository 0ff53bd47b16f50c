#pragma once

#include <cufile.h>

#include <map>
#include <memory>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "io/request.hpp"

// What the drop-in's functions have in common. No exception crosses to the caller.

namespace vramp::compat {

[[noreturn]] void refuse(OpError code);

template <class T>
T& required(T* pointer) {
  if (pointer == nullptr) refuse(OpError::invalid_value);
  return *pointer;
}

/// These log the failure's message, for which cuFile's interface has no place.
CUfileError_t outcome_of(const std::exception_ptr& failure) noexcept;

/// The count, minus an OpError, or -1 with errno set.
ssize_t count_of(const detail::IoResult& result) noexcept;

template <class Body>
CUfileError_t guarded(Body body) noexcept {
  return outcome_of(detail::failure_of(body));
}

/// Never the same twice, nor as one that a forked child has inherited.
void* new_handle() noexcept;

/// Objects that the program knows by an opaque pointer, which is never followed. Thread-safe.
template <class T>
class Handles {
 public:
  /// `conflicts` is asked about each that is there. Null if it says yes.
  template <class Conflicts>
  void* add(std::shared_ptr<T> object, Conflicts conflicts) {
    const vramp::detail::WriterLock lock(mutex_);
    for (const auto& [handle, other] : all_) {
      if (conflicts(*other)) return nullptr;
    }
    return all_.emplace(new_handle(), std::move(object)).first->first;
  }

  std::shared_ptr<T> at(void* handle, OpError unknown) {
    const vramp::detail::ReaderLock lock(mutex_);
    const auto found = all_.find(handle);
    if (found == all_.end()) refuse(unknown);
    return found->second;
  }

  /// Whether it was there. It is destroyed without the lock.
  bool remove(void* handle) {
    vramp::detail::WriterLock lock(mutex_);
    const auto entry = all_.extract(handle);
    lock.unlock();
    return !entry.empty();
  }

 private:
  vramp::detail::SharedMutex mutex_;
  std::map<void*, std::shared_ptr<T>> all_ GUARDED_BY(mutex_);
};

/// Throws Error (handle_not_registered, invalid_value).
std::shared_ptr<detail::OpenFile> file_of(CUfileHandle_t handle);

/// From cuFile's signed offsets. It does not call the driver.
detail::IoRequest request_of(Opcode opcode, std::shared_ptr<detail::OpenFile> file,
                             const detail::BufferExtent& buffer, std::size_t bytes,
                             off_t file_offset, off_t buffer_offset);

/// As cuFile does at a first registration.
void open_driver_if_closed();
bool driver_is_open();

}  // namespace vramp::compat
