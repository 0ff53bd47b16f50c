#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "vramp/deadline.hpp"
#include "vramp/device.hpp"
#include "vramp/dtype.hpp"

namespace vramp {

namespace detail {
class TensorMemory;
}

/// A dense, row-major array on a device. A cheap handle that keeps its memory alive; thread-safe.
class Tensor {
 public:
  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] DType dtype() const noexcept;
  [[nodiscard]] std::span<const std::int64_t> shape() const noexcept;
  [[nodiscard]] std::size_t bytes() const noexcept;
  [[nodiscard]] Device& device() const noexcept;

  /// A device address, 256-byte aligned and never null.
  [[nodiscard]] void* data() const noexcept;

  /// Attached tensors are. A write to one faults: it ends the CUDA context, or the host process.
  [[nodiscard]] bool read_only() const noexcept;

  /// Fills `target` with the bytes from `offset` on. It does not wait for the caller's own streams.
  /// Throws Error (invalid_argument) if the range passes the tensor's end, and (parked).
  void copy_to_host(std::span<std::byte> target, std::size_t offset = 0,
                    const Deadline& deadline = {}) const;

  [[nodiscard]] const detail::TensorMemory& memory() const noexcept { return *memory_; }

 private:
  friend class Bundle;
  Tensor(std::shared_ptr<const detail::TensorMemory> memory, std::size_t index) noexcept;

  std::shared_ptr<const detail::TensorMemory> memory_;
  std::size_t index_;
};

/// Named tensors on one device. A handle that keeps them all alive; thread-safe.
class Bundle {
 public:
  /// In the order of the files.
  [[nodiscard]] std::vector<Tensor> tensors() const;

  /// Throws Error (not_found).
  [[nodiscard]] Tensor at(std::string_view name) const;
  [[nodiscard]] Device& device() const noexcept;

  explicit Bundle(std::vector<std::shared_ptr<const detail::TensorMemory>> runs) noexcept;

 private:
  std::vector<std::shared_ptr<const detail::TensorMemory>> runs_;  // Never empty.
};

struct LoadOptions {
  Deadline deadline{};

  /// Called on the loading thread, about every 50 ms and at the end. If it throws, so does the
  /// load.
  std::function<void(std::uint64_t bytes_done, std::uint64_t bytes_total)> progress{};

  /// As in AllocationOptions. Only for load_file.
  std::string tag{};
};

/// Reads a safetensors file, an index or a model folder into writable blocks of the device's
/// Manager. Each is freed with the last handle to it; small neighbours share one. On return the
/// tensors are usable from any stream. On failure nothing is left allocated.
Bundle load_file(const std::filesystem::path& path, Device& device,
                 const LoadOptions& options = {});

}  // namespace vramp
