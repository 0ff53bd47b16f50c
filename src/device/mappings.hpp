#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/backing.hpp"

// The registry of all GPU memory that this process has mapped through vramp, which is what a
// suspension takes off the GPU. It changes only under a pass of the gate. Thread-safe.

namespace vramp::detail {

/// Memory that the program made, and whose handles it may hold.
class ForeignMemory {
 public:
  ForeignMemory() = default;
  ForeignMemory(const ForeignMemory&) = delete;
  ForeignMemory& operator=(const ForeignMemory&) = delete;
  virtual ~ForeignMemory() = default;

  virtual void release(Device& gpu) noexcept = 0;

  /// Memory of the same kind takes its place, with no access yet.
  virtual void map_anew(Device& gpu, std::span<std::byte> addresses) = 0;
};

struct Mapping {
  Device* device = nullptr;
  std::span<std::byte> addresses;
  std::optional<Access> access;

  /// Its Backing's hold on the memory, if that object still exists.
  std::weak_ptr<Backing::Hold> hold;

  /// Null for private memory. Shared memory is imported again, never copied.
  std::shared_ptr<const Descriptor> shared;

  std::shared_ptr<ForeignMemory> foreign{};  ///< Null for vramp's own.
  CapCharge charge{};

  /// Both only behind the closed gate. Nothing here then holds the memory but `shared`.
  void evacuate() const noexcept;

  /// Private memory comes back writable, with any contents. If it throws, nothing is mapped.
  void reinstate() const;
};

void register_mapping(Mapping mapping);
void register_access(std::span<std::byte> addresses, Access access);
void unregister_mapping(std::byte* start) noexcept;

/// The GPU on which vramp has mapped that address; null if it has not.
Device* gpu_of_mapping(const std::byte* address);

/// Sets the access of all mappings on `gpu` again, so that a new peer gets it too.
void renew_access(Device& gpu);

struct HeldBytes {
  std::size_t own = 0;        ///< Private.
  std::size_t evacuated = 0;  ///< Of that.
  std::size_t shared = 0;
};

/// It calls no driver.
std::map<Device*, HeldBytes> mapped_bytes();

/// A mapping that has no access yet is left out.
std::vector<Mapping> usable_mappings();

}  // namespace vramp::detail
