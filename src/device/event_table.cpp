#include "device/event_table.hpp"

#include <sys/mman.h>

#include <array>

#include "base/random.hpp"
#include "base/system_error.hpp"
#include "device/waiting.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kEventTableSubject = "the table of shared events";
constexpr std::size_t kEventCounters = 4096;
constexpr std::size_t kEventSlots = 65536;

}  // namespace

// It begins as zeros. Another layout needs another magic in the handles of program_events.cpp.
struct EventTable::Layout {
  struct Slot {
    std::atomic<std::uint64_t> point;  // The value times kEventCounters, plus the counter's index.
    std::atomic<std::uint32_t> serial;
    std::atomic<bool> is_taken;
  };

  std::array<std::atomic<std::uint64_t>, kEventCounters> counters;
  std::array<std::atomic<std::uint64_t>, kEventCounters> promised;  // What each counter will reach.
  std::array<std::atomic<std::uint64_t>, 512> probes;  // Many, so that callers seldom share one.
  std::array<Slot, kEventSlots> slots;
};

Descriptor EventTable::create_file() { return create_memory_file("vramp-events", sizeof(Layout)); }

EventTable::EventTable(const Descriptor& file)
    : shared_(static_cast<Layout*>(
          mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0))) {
  if (shared_ == MAP_FAILED) throw system_error(errno, "map", kEventTableSubject);
}

bool EventTable::is_view_of(const Descriptor& file) const {
  const std::uint64_t written = unpredictable_number();
  const std::size_t index = written % shared_->probes.size();
  shared_->probes[index] = written;
  std::uint64_t found = ~written;
  read_at(file.get(), std::as_writable_bytes(std::span(&found, 1)),
          offsetof(Layout, probes) + (index * sizeof found), kEventTableSubject);
  return found == written;
}

std::span<std::byte> EventTable::counters() const noexcept {
  return std::as_writable_bytes(std::span(shared_->counters));
}

EventTable::Point EventTable::unpacked(std::uint64_t point) const noexcept {
  return {&shared_->counters[point % kEventCounters], point / kEventCounters};
}

std::optional<EventTable::Name> EventTable::add_event() const noexcept {
  for (std::uint32_t index = 0; index < kEventSlots; ++index) {
    Layout::Slot& slot = shared_->slots[index];
    if (slot.is_taken || !unpacked(slot.point).has_passed() || slot.is_taken.exchange(true))
      continue;
    return Name{index, ++slot.serial};
  }
  return std::nullopt;
}

void EventTable::remove_event(Name event) const noexcept {
  shared_->slots[event.slot % kEventSlots].is_taken = false;
}

EventTable::Point EventTable::take_counter() const {
  Point taken;
  const auto take = [&] {
    for (std::size_t index = 0; index < kEventCounters; ++index) {
      std::uint64_t reached = shared_->counters[index];
      taken = {&shared_->counters[index], reached + 1};
      if (shared_->promised[index].compare_exchange_strong(reached, taken.value)) return true;
    }
    return false;
  };
  poll_until(take, "an earlier record of a shared event", {});
  return taken;
}

void EventTable::set_last_record(Name event, Point point) const noexcept {
  Layout::Slot& slot = shared_->slots[event.slot % kEventSlots];
  const auto index = static_cast<std::uint64_t>(point.counter - shared_->counters.data());
  if (slot.serial == event.serial) slot.point = (point.value * kEventCounters) + index;
}

EventTable::Point EventTable::last_record(Name event) const noexcept {
  const Layout::Slot& slot = shared_->slots[event.slot % kEventSlots];
  const std::uint64_t point = slot.point;  // First, or it could be that of the slot's next event.
  return unpacked(slot.serial == event.serial ? point : 0);
}

}  // namespace vramp::detail
