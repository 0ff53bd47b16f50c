#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/backing.hpp"

// The registry of all GPU memory that this process has mapped through vramp, which is what a
// suspension takes off the GPU. It changes only under a pass of the gate. Thread-safe.

namespace vramp::detail {

struct Mapping {
  Device* device = nullptr;
  std::span<std::byte> addresses;
  std::optional<Access> access;

  /// Its Backing's hold on the memory, if that object still exists.
  std::weak_ptr<Backing::Hold> hold;

  /// Null for private memory. Shared memory is imported again, never copied.
  std::shared_ptr<const Descriptor> shared;

  /// Both only behind the closed gate. Nothing here then holds the memory but `shared`.
  void evacuate() const noexcept;

  /// Private memory comes back writable, with any contents. If it throws, nothing is mapped.
  void reinstate() const;
};

void register_mapping(Mapping mapping);
void register_access(std::span<std::byte> addresses, Access access);
void unregister_mapping(std::byte* start) noexcept;

/// By address. Those that have no access yet hold nothing, and are left out.
std::vector<Mapping> usable_mappings();

}  // namespace vramp::detail
