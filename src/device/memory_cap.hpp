#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/descriptor.hpp"
#include "base/mutex.hpp"
#include "base/sizes.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// What a context counts as under a cap. Its true size cannot be known before it starts.
inline constexpr std::size_t kContextCharge = 512 * kMiB;

/// Memory counts against the cap until the last copy of this has gone.
using CapCharge = std::shared_ptr<const void>;

/// The limit that `vramp run --memory` sets on what a tree of processes may have on each GPU.
/// Each process shows its use as a lock of that length in a file that they share. So the cap needs
/// no keeper, a stopped process holds up nobody, and a dead one counts no more. Thread-safe.
class MemoryCap {
 public:
  /// All processes that give the same file and `tree` share `limit`. Later calls do nothing.
  void open(Descriptor file, std::uint64_t tree, std::uint64_t limit);

  /// Nothing if there is no cap.
  [[nodiscard]] std::optional<std::uint64_t> limit() const noexcept;

  /// How much more the tree may have on the GPU with that UUID. Without a cap, all there could be.
  [[nodiscard]] std::uint64_t room_on(const std::string& uuid);

  /// Throws OutOfMemory. Without a cap the charge is null.
  [[nodiscard]] CapCharge charge(const Device& gpu, std::size_t bytes);

 private:
  /// This process's share of the cap on one GPU.
  struct Use {
    std::uint64_t bytes = 0;
    ByteRange lock;  ///< A byte of the file stands for a MiB.
  };

  [[nodiscard]] ByteRange slots_of(const std::string& uuid) const REQUIRES(mutex_);
  [[nodiscard]] std::uint64_t used_by_tree(const std::string& uuid) REQUIRES(mutex_);
  void set_use(const std::string& uuid, std::uint64_t bytes) REQUIRES(mutex_);
  bool try_to_add(const std::string& uuid, std::size_t bytes);
  void refund(const std::string& uuid, std::size_t bytes) noexcept;

  ForkGuard guard_;
  std::atomic<std::uint64_t> limit_{0};  // 0 for none.
  Mutex mutex_;
  Descriptor file_ GUARDED_BY(mutex_);
  std::uint64_t tree_ GUARDED_BY(mutex_) = 0;
  std::map<std::string, Use> uses_ GUARDED_BY(mutex_);
};

inline MemoryCap& memory_cap() { return process_local<MemoryCap>(); }

/// How much new private memory this process could make on the device now.
inline std::uint64_t free_within_cap(const Device& device) {
  const std::uint64_t free = device.memory().free;
  return device.kind() == DeviceKind::cuda ? std::min(free, memory_cap().room_on(device.uuid()))
                                           : free;
}

}  // namespace vramp::detail
