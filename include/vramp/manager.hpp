#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "vramp/deadline.hpp"
#include "vramp/resource.hpp"

namespace vramp {

namespace detail {
class Allocator;
struct ReservedBytes;
}  // namespace detail

struct AllocationOptions {
  /// Blocks under one tag park and wake together. Empty for none.
  std::string tag{};

  /// Short of memory, a request waits for the work that freed blocks still have queued.
  Deadline deadline{};
};

struct TagStatistics {
  std::size_t live = 0;  ///< Parked or not.
  std::size_t peak = 0;
  std::size_t reserved = 0;
  bool parked = false;
};

/// In bytes. Blocks count rounded up to 256.
struct Statistics {
  std::size_t live = 0;  ///< Blocks and reservations on the device: what the hard limit bounds.

  /// The most that was live. While threads allocate at the same moment on streams of their own, it
  /// can include blocks that one of them had just freed.
  std::size_t peak = 0;

  std::size_t reserved = 0;      ///< Physical memory held.
  std::size_t largest_free = 0;  ///< Among the free blocks, as they lie now, in vramp's own pool.
  std::map<std::string, TagStatistics> tags;
};

/// Memory that is set aside, so that allocating it cannot fail. Each byte is given out once: a
/// freed block goes back to the manager. Destruction returns what is left, and leaves the blocks.
/// Move-only and thread-safe.
class Reservation final : public Resource {
 public:
  Reservation(Reservation&& other) noexcept;
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() override;

  /// Takes `bytes`, rounded up to 256, usable on any stream. Throws Error (invalid_argument) for
  /// more than remaining(), and (parked) while its tag is.
  void* allocate(std::size_t bytes, StreamView stream) override;
  std::error_code deallocate(void* address, std::size_t bytes, StreamView stream) noexcept override;

  [[nodiscard]] std::size_t remaining() const;

  explicit Reservation(std::unique_ptr<detail::ReservedBytes> held) noexcept;

 private:
  std::unique_ptr<detail::ReservedBytes> held_;
};

/// A device's memory manager. It works from first use, with no limit; install() sets it up.
/// It lives as long as the device. Thread-safe.
class Manager final : public Resource {
 public:
  static Manager& of(Device& device);

  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;
  ~Manager() override;

  /// While `stream` is capturing a graph, the block is allocated once, now, and is the same in
  /// every launch. Throws OutOfMemory, and Error (parked) for a tag that is.
  void* allocate(std::size_t bytes, StreamView stream) override;
  void* allocate(std::size_t bytes, StreamView stream, const AllocationOptions& options);

  /// Any stream of the device will do, once it is ordered after the allocation and the uses. One
  /// that is capturing keeps the block until the graph is gone. With none, as with cudaFree, the
  /// pieces that this leaves empty go back to the device. Returns Errc::not_allocated for anything
  /// but null or the start of a live block.
  std::error_code deallocate(void* address, StreamView stream) noexcept;
  std::error_code deallocate(void* address, std::size_t bytes, StreamView stream) noexcept override;

  /// Throws as allocate() does.
  Reservation reserve(std::size_t bytes, const AllocationOptions& options = {});

  /// Waits for the device, copies the tag's live blocks to host memory, or to a nameless file in
  /// the folder `to`, and gives their memory back. No work may use them until wake(); they may be
  /// freed. It first waits for a load into them. After a failure they are as they were. Throws
  /// Error (not_found) for a tag that was never used. Parking a parked tag does nothing, and nor
  /// does waking one that is awake.
  void park(std::string_view tag, const std::filesystem::path& to = {},
            const Deadline& deadline = {});

  /// As park(), but keeps nothing, even of a tag that is parked: the blocks come back zeroed.
  void discard(std::string_view tag, const Deadline& deadline = {});

  /// Puts every block back at its address, or throws, OutOfMemory say, and leaves the tag parked.
  void wake(std::string_view tag, const Deadline& deadline = {});

  /// Waits for the work on freed blocks, then gives every empty piece back to the device.
  /// Returns how many bytes that was.
  std::size_t trim(const Deadline& deadline = {});

  [[nodiscard]] Statistics statistics() const;

  explicit Manager(std::unique_ptr<detail::Allocator> allocator) noexcept;
  [[nodiscard]] detail::Allocator& allocator() const noexcept { return *allocator_; }

 private:
  std::unique_ptr<detail::Allocator> allocator_;
};

}  // namespace vramp
