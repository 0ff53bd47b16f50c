#pragma once

#include <atomic>
#include <memory>

#include "base/mutex.hpp"

namespace vramp::detail {

/// What the layers above keep for one device: at most one object of each type, made on first use.
/// Thread-safe.
class Services {
 public:
  Services() = default;
  Services(const Services&) = delete;
  Services& operator=(const Services&) = delete;
  ~Services() { clear(); }

  /// `make` returns a shared_ptr<T>, and must not ask for another service.
  template <class T, class Make>
  T& get(Make make) {
    if (T* known = find<T>()) return *known;
    const MutexLock lock(mutex_);
    if (T* known = find<T>()) return *known;
    const std::shared_ptr<T> made = make();
    newest_ = new Entry{&kKey<T>, made, newest_};
    return *made;
  }

  /// Null if there is none yet. It takes no lock.
  template <class T>
  [[nodiscard]] T* find() const noexcept {
    for (const Entry* entry = newest_; entry != nullptr; entry = entry->older) {
      if (entry->key == &kKey<T>) return static_cast<T*>(entry->service.get());
    }
    return nullptr;
  }

  /// For the device's destructor.
  void clear() noexcept {
    while (const Entry* entry = newest_) {
      newest_ = entry->older;
      delete entry;
    }
  }

 private:
  template <class T>
  static constexpr char kKey = 0;  // Only its address counts.

  struct Entry {
    const void* key;
    std::shared_ptr<void> service;
    const Entry* older;
  };

  Mutex mutex_;  // It lets one thread add an entry. Readers need no lock.
  std::atomic<const Entry*> newest_{nullptr};
};

}  // namespace vramp::detail
