#include "device/memory_cap.hpp"

#include <xxhash.h>

#include <algorithm>
#include <thread>

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

// Each tree has a row of slots in the file for each GPU, and each process locks the start of one.
constexpr std::uint64_t kCapSlot = std::uint64_t{1} << 26U;
constexpr std::uint64_t kCapRow = kCapSlot << 10U;

constexpr const char* kCapFileName = "the memory cap";

}  // namespace

void MemoryCap::open(Descriptor file, std::uint64_t tree, std::uint64_t limit) {
  const MutexLock lock(mutex_);
  if (file_) return;
  file_ = std::move(file);
  tree_ = tree;
  limit_ = limit;
}

std::optional<std::uint64_t> MemoryCap::limit() const noexcept {
  return limit_ != 0 ? std::optional(limit_.load()) : std::nullopt;
}

ByteRange MemoryCap::slots_of(const std::string& uuid) const {
  return {round_down(XXH3_64bits_withSeed(uuid.data(), uuid.size(), tree_) >> 2U, kCapRow),
          kCapRow};
}

std::uint64_t MemoryCap::used_by_tree(const std::string& uuid) {
  return uses_[uuid].bytes + (count_locked_bytes(file_.get(), slots_of(uuid)) * kMiB);
}

void MemoryCap::set_use(const std::string& uuid, std::uint64_t bytes) {
  Use& use = uses_[uuid];
  const std::uint64_t mebibytes = round_up(bytes, kMiB) / kMiB;
  if (use.lock.size == 0 && mebibytes > 0) {
    const auto lock =
        lock_in_vacant_slot(file_.get(), slots_of(uuid), kCapSlot, mebibytes, kCapFileName);
    if (!lock) throw Error(Errc::refused, uuid, "too many processes share one memory cap");
    use.lock = *lock;
  } else if (mebibytes != use.lock.size) {
    // The rest of its slot is this process's alone, so nothing can be in the way.
    const auto [less, more] = std::minmax({mebibytes, use.lock.size});
    try_lock_range(file_.get(), {use.lock.start + less, more - less},
                   mebibytes == more ? ByteLock::exclusive : ByteLock::none, kCapFileName);
    use.lock.size = mebibytes;
  }
  use.bytes = bytes;
}

std::uint64_t MemoryCap::room_on(const std::string& uuid) {
  if (limit_ == 0) return UINT64_MAX;
  const MutexLock lock(mutex_);
  return limit_ - std::min(limit_.load(), used_by_tree(uuid));
}

// Each adds before it counts the others, so of two that overlap, at least one sees the other.
bool MemoryCap::try_to_add(const std::string& uuid, std::size_t bytes) {
  const MutexLock lock(mutex_);
  const std::uint64_t before = uses_[uuid].bytes;
  set_use(uuid, before + bytes);
  if (used_by_tree(uuid) <= limit_) return true;
  set_use(uuid, before);
  return false;
}

CapCharge MemoryCap::charge(const Device& gpu, std::size_t bytes) {
  if (limit_ == 0) return nullptr;
  // Two that see each other both step back, and then one of them is first.
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(unpredictable_number() % 500))) {
    if (const std::uint64_t room = room_on(gpu.uuid()); bytes > room) {
      throw OutOfMemory(
          gpu.name(), bytes, room, Limit::device,
          text("it needs {} on {}, and {} is left of the cap of {}", human_bytes(bytes), gpu.name(),
               human_bytes(room), human_bytes(limit_)),
          "Give `vramp run --memory` a larger size.");
    }
    if (try_to_add(gpu.uuid(), bytes))
      return {this, [this, &gpu, bytes](const void* /*cap*/) { refund(gpu.uuid(), bytes); }};
  }
}

void MemoryCap::refund(const std::string& uuid, std::size_t bytes) noexcept {
  if (guard_.inherited()) return;
  failure_of([&] {
    const MutexLock lock(mutex_);
    set_use(uuid, uses_[uuid].bytes - bytes);
  });
}

}  // namespace vramp::detail
