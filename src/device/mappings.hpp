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

class Share;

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

/// For as long as a process maps memory that was handed to it, it holds a memory file of this name.
/// The driver alone could never restore it then.
inline constexpr const char* kHandedMemoryLabel = "vramp-handed-memory";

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

  /// Set for a block's piece that programs share by a legacy handle. It is then suspended as that
  /// share, and is not among the usable mappings.
  std::shared_ptr<Share> share{};

  [[nodiscard]] std::size_t private_bytes() const noexcept { return shared ? 0 : addresses.size(); }

  /// These three only behind the closed gate. After this one, nothing here holds the memory but
  /// `shared`.
  void evacuate() const noexcept;

  /// Waits until the process has been granted the room. Call it before reinstate().
  void take_room() const;

  /// Private memory comes back writable, with any contents. It is new, or else `handed`, which
  /// another process has made. If it throws, nothing is mapped.
  void reinstate(Descriptor handed = {}) const;
};

/// The private memory of `mappings`, in pieces of the GPU's granularity.
std::vector<std::span<std::byte>> chunks_of(std::span<const Mapping> mappings);

void register_mapping(Mapping mapping);
void register_access(std::span<std::byte> addresses, Access access);
void register_share(const std::byte* start, std::shared_ptr<Share> share);
void unregister_mapping(std::byte* start) noexcept;

/// Null unless the mapping that starts there has one.
std::shared_ptr<Share> share_mapped_at(const std::byte* start);
std::vector<Mapping> mappings_of_shares();

/// The GPU on which vramp has mapped that address; null if it has not.
Device* gpu_of_mapping(const std::byte* address);

/// Empty unless the mapping that starts there was handed over. CUDA cannot export that one.
Descriptor descriptor_of_handed(const std::byte* start);

/// Sets the access of all mappings on `gpu` again, so that a new peer gets it too.
void renew_access(Device& gpu);

struct HeldBytes {
  std::size_t own = 0;        ///< Private.
  std::size_t evacuated = 0;  ///< Of that.
  std::size_t handed = 0;     ///< Of that too.
  std::size_t shared = 0;
};

/// Shares are left out. It calls no driver.
std::map<Device*, HeldBytes> mapped_bytes();

/// A mapping that has no access yet is left out.
std::vector<Mapping> usable_mappings();

}  // namespace vramp::detail
