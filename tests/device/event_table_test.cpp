#include "device/event_table.hpp"

#include <gtest/gtest.h>

#include <array>
#include <set>
#include <thread>
#include <vector>

namespace vramp::detail {
namespace {

/// Two views of one table, as two processes have.
class EventTables : public testing::Test {
 protected:
  static void finish(EventTable::Point point) { *point.counter = point.value; }

  EventTable::Name add_event() {
    const auto event = exporter_.add_event();
    EXPECT_TRUE(event.has_value());
    return event.value_or(EventTable::Name());
  }

  EventTable::Point record(EventTable::Name event) {
    const EventTable::Point point = exporter_.take_counter();
    exporter_.set_last_record(event, point);
    return point;
  }

  Descriptor file_ = EventTable::create_file();
  EventTable exporter_{file_};
  EventTable importer_{file_};
};

TEST_F(EventTables, KeepEachRecordsOwnEnd) {
  const auto event = add_event();
  EXPECT_TRUE(importer_.last_record(event).has_passed());
  const auto first = record(event);
  const auto awaited = importer_.last_record(event);
  finish(record(event));
  EXPECT_TRUE(importer_.last_record(event).has_passed());
  EXPECT_FALSE(awaited.has_passed());
  finish(first);
  EXPECT_TRUE(awaited.has_passed());
  record(event);  // It takes the first one's counter again.
  EXPECT_TRUE(awaited.has_passed());
  EXPECT_FALSE(importer_.last_record(event).has_passed());
}

TEST_F(EventTables, UseASlotAgainOnlyOnceItsLastRecordHasPassed) {
  const auto removed = add_event();
  const auto point = record(removed);
  exporter_.remove_event(removed);
  EXPECT_NE(add_event().slot, removed.slot);
  EXPECT_FALSE(importer_.last_record(removed).has_passed());
  finish(point);
  const auto next = add_event();
  ASSERT_EQ(next.slot, removed.slot);
  record(removed);
  EXPECT_TRUE(importer_.last_record(next).has_passed());
  record(next);
  EXPECT_TRUE(importer_.last_record(removed).has_passed());
}

TEST_F(EventTables, NeverGiveTwoTakersTheSameValueOfACounter) {
  constexpr std::size_t kEach = 5000;
  std::array<std::vector<EventTable::Point>, 4> taken;
  std::vector<std::jthread> takers;
  takers.reserve(taken.size());
  for (auto& own : taken) {
    takers.emplace_back([&] {
      while (own.size() < kEach) finish(own.emplace_back(exporter_.take_counter()));
    });
  }
  takers.clear();
  std::set<std::pair<const void*, std::uint64_t>> distinct;
  for (const auto& own : taken) {
    for (const auto& point : own) distinct.emplace(point.counter, point.value);
  }
  EXPECT_EQ(distinct.size(), taken.size() * kEach);
}

}  // namespace
}  // namespace vramp::detail
