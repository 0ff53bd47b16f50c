#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace vramp {

namespace detail {
class Backend;
}

enum class DeviceKind { host, cuda };

struct MemoryInfo {
  std::uint64_t free = 0;
  std::uint64_t total = 0;
};

/// A GPU, or host memory under a GPU's rules. Each exists once and lives as long as the process, so
/// compare by address. Thread-safe.
///
/// On a GPU, vramp works in the primary context, which it starts on first need, and leaves the
/// calling thread's current context as it was.
class Device {
 public:
  /// `name` is "host", "cuda:N", a UUID ("GPU-..."), "cuda" (the calling thread's current GPU, else
  /// the first) or "auto" ("cuda" if there is a GPU, else "host").
  /// Throws Error (no_device, invalid_argument); only "auto" ever falls back to the host, and
  /// not for a GPU whose driver is broken.
  static Device& open(std::string_view name = "auto");

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  [[nodiscard]] DeviceKind kind() const noexcept;

  /// "host" or "cuda:N". N depends on this process's CUDA_VISIBLE_DEVICES.
  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] int ordinal() const noexcept;

  /// The same in every process; "host" for the host.
  [[nodiscard]] const std::string& uuid() const noexcept;

  /// On the host, cgroup limits count, and cache that the kernel can reclaim is free.
  [[nodiscard]] MemoryInfo memory() const;

  explicit Device(std::unique_ptr<detail::Backend> backend);
  [[nodiscard]] detail::Backend& backend() const noexcept { return *backend_; }

 private:
  std::unique_ptr<detail::Backend> backend_;
};

}  // namespace vramp
