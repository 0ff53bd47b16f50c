#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "model/manifest.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// Where all of a bundle's tensors are, whether or not they still have their memory.
struct TensorTable {
  TensorTable(Device& on, std::byte* start, Manifest tensors)
      : device(on), base(start), manifest(std::move(tensors)) {}

  Device& device;
  std::byte* base;
  Manifest manifest;
  std::string tag;  ///< Of the manager's blocks, if they have one.

  mutable std::once_flag indexed;  ///< By the first lookup; most callers only iterate.
  mutable std::unordered_map<std::string_view, std::size_t> by_name;
};

/// What keeps a run of those tensors alive.
class TensorMemory {
 public:
  TensorMemory() = default;
  TensorMemory(const TensorMemory&) = delete;
  TensorMemory& operator=(const TensorMemory&) = delete;
  virtual ~TensorMemory() = default;

  [[nodiscard]] virtual bool read_only() const noexcept = 0;

  std::shared_ptr<const TensorTable> table;
  std::size_t end =
      0;  ///< The position after its last tensor. It starts where the one before ends.
};

}  // namespace vramp::detail
