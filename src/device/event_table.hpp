#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "base/descriptor.hpp"

// The state of the events that one process shares with others, in a memory file that they all map.
//
// Recording an event takes a counter that no stream is about to raise, has the stream raise it by
// one, and notes that counter and value as the event's. A stream waits for the event by waiting for
// the value. An event cannot have one counter of its own, since two streams could then finish their
// records out of order, and the later record would release those that wait for the earlier one.

namespace vramp::detail {

/// A view of such a file, which stays mapped for the life of the process. Thread-safe.
class EventTable {
 public:
  /// A slot is used again, and its serial number tells its events apart.
  struct Name {
    std::uint32_t slot = 0;
    std::uint32_t serial = 0;
  };

  /// The end of the work that came before one record.
  struct Point {
    std::atomic<std::uint64_t>* counter = nullptr;
    std::uint64_t value = 0;

    [[nodiscard]] bool has_passed() const noexcept { return *counter >= value; }
  };

  static Descriptor create_file();
  explicit EventTable(const Descriptor& file);

  /// False also for a copy of this table's file, such as a process gets when it is restored from an
  /// image. Very rarely it is false for the same file.
  [[nodiscard]] bool is_view_of(const Descriptor& file) const;

  /// The memory that streams read and write, which therefore has to be pinned.
  [[nodiscard]] std::span<std::byte> counters() const noexcept;

  /// Nothing if the table is full.
  [[nodiscard]] std::optional<Name> add_event() const noexcept;

  /// Others can still wait for its last record.
  void remove_event(Name event) const noexcept;

  /// The caller has to raise the counter to the value. This waits while all counters are taken.
  [[nodiscard]] Point take_counter() const;

  /// Call it only once the raise is queued, since a wait that is queued first could block it.
  void set_last_record(Name event, Point point) const noexcept;

  /// It has passed if the event was never recorded, or if its slot has gone to another.
  [[nodiscard]] Point last_record(Name event) const noexcept;

 private:
  struct Layout;

  [[nodiscard]] Point unpacked(std::uint64_t point) const noexcept;

  Layout* shared_;
};

}  // namespace vramp::detail
