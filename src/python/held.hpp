#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "ipc/peer.hpp"
#include "python/gil.hpp"

// What the bindings of the shared objects have in common.

namespace vramp::python {

using Seconds = std::optional<double>;
using PyType = std::pair<std::string, std::vector<std::int64_t>>;

/// As without_gil, and the deadline also comes after `timeout`.
template <class Work>
auto timed(Seconds timeout, Work work) {
  return without_gil([&](const Deadline& interrupted) {
    constexpr double kForEver = 1e9;
    if (!timeout || *timeout >= kForEver) return work(interrupted);
    const std::chrono::duration<double> left(*timeout > 0 ? *timeout : 0);
    return work(
        Deadline::after(std::chrono::duration_cast<Deadline::Clock::duration>(left)).or_when([&] {
          return detail::failure_of([&] { interrupted.check(""); }) != nullptr;
        }));
  });
}

/// Python's hold on a handle, whose end may wait for a device. A call works on a copy, so another
/// thread can close it meanwhile.
template <class T>
class Held {
 public:
  explicit Held(T value) : value_(std::make_shared<T>(std::move(value))) {}
  Held(Held&&) noexcept = default;
  Held& operator=(Held&&) = delete;
  ~Held() { close(false); }

  /// It ends the calls that are waiting. After a failure, the peers are told of a death.
  void close(bool failed) noexcept {
    if (!value_) return;
    auto last = std::move(value_);
    *closed_ = true;
    std::optional<GilReleased> released;
    if (Py_IsInitialized() != 0) released.emplace();
    detail::set_this_thread_failing(failed);
    last = nullptr;
    detail::set_this_thread_failing(false);
  }

  [[nodiscard]] bool is_open() const noexcept { return value_ != nullptr; }

  [[nodiscard]] const std::shared_ptr<T>& get() const {
    if (!value_) throw Error(Errc::invalid_argument, "", "it is closed, or has been given back");
    return value_;
  }

  /// Returns `work(T&, deadline)`, without the GIL.
  template <class Work>
  auto use(Seconds timeout, Work work) const {  // NOLINT(modernize-use-nodiscard): it may be void.
    std::shared_ptr<T> kept = get();
    return timed(timeout, [&](const Deadline& deadline) {
      try {
        return work(*kept, deadline.or_when([&closed = *closed_] { return closed.load(); }));
      } catch (...) {
        kept = nullptr;  // Not while unwinding, which would count as a death.
        throw;
      }
    });
  }

  /// Likewise for a step that ends it, and which only one thread may take. If that fails, it stays.
  template <class Work>
  auto finish(Seconds timeout, Work work) {
    std::shared_ptr<T> kept = get();
    value_ = nullptr;
    try {
      return timed(timeout, [&](const Deadline& deadline) { return work(*kept, deadline); });
    } catch (const Error& error) {
      if (error.code() != Errc::peer_died) value_ = std::move(kept);
      throw;
    }
  }

 private:
  std::shared_ptr<T> value_;
  std::unique_ptr<std::atomic<bool>> closed_ = std::make_unique<std::atomic<bool>>(false);
};

inline ArrayType array_type(const PyType& type) {
  if (const auto dtype = parse_dtype(type.first)) return {*dtype, type.second};
  throw Error(Errc::invalid_argument, type.first,
              detail::text("{} is no type of element", detail::quote(type.first)));
}

inline Lifetime lifetime_of(bool keep) {
  return keep ? Lifetime::until_dropped : Lifetime::last_user;
}
inline WaitMode wait_of(bool spin) { return spin ? WaitMode::spin : WaitMode::sleep; }

/// Returns a Held of `open(options)`. A `wait` of 0 does not wait for the name.
template <class Open>
auto opened(double wait, const std::optional<PyType>& type, Open open) {
  return Held(timed(wait > 0 ? Seconds(wait) : std::nullopt, [&](const Deadline& deadline) {
    return open(
        OpenOptions{wait > 0, type ? std::optional(array_type(*type)) : std::nullopt, deadline});
  }));
}

}  // namespace vramp::python
