#pragma once

#include <memory>
#include <mutex>
#include <typeindex>
#include <utility>
#include <vector>

namespace vramp::detail {

/// What the layers above keep for one device: at most one object of each type, made on first use.
/// Thread-safe.
class Services {
 public:
  /// `make` returns a shared_ptr<T>, and must not ask for another service.
  template <class T, class Make>
  T& get(Make make) {
    const std::scoped_lock lock(mutex_);
    if (T* known = find_locked<T>()) return *known;
    std::shared_ptr<T> made = make();
    all_.emplace_back(typeid(T), made);
    return *made;
  }

  /// Null if there is none yet.
  template <class T>
  T* find() {
    const std::scoped_lock lock(mutex_);
    return find_locked<T>();
  }

  /// For the device's destructor.
  void clear() noexcept { all_.clear(); }

 private:
  template <class T>
  T* find_locked() {
    for (const auto& [type, service] : all_) {
      if (type == typeid(T)) return static_cast<T*>(service.get());
    }
    return nullptr;
  }

  std::mutex mutex_;
  std::vector<std::pair<std::type_index, std::shared_ptr<void>>> all_;
};

}  // namespace vramp::detail
