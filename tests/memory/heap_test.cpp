#include "memory/heap.hpp"

#include <rapidcheck.h>

#include <map>

#include "base/sizes.hpp"
#include "support/support.hpp"

namespace vramp::test {
namespace {

constexpr Address kHeapStart = Address{1} << 40U;

/// The state of every 256 bytes.
class HeapModel {
 public:
  static constexpr std::size_t kUnits = 600;
  static constexpr char kAway = ' ';
  static constexpr char kFree = '.';
  static constexpr char kLive = '#';

  /// Whether all of it was in the state `from`.
  bool change(Extent extent, char from, char to) {
    const std::size_t first = (extent.address - kHeapStart) / 256;
    const std::size_t count = extent.bytes / 256;
    const bool was = units_.substr(first, count) == std::string(count, from);
    units_.replace(first, count, count, to);
    return was;
  }

  /// The run of `state` that starts at the first such unit from `from` on.
  [[nodiscard]] Extent run(char state, std::size_t from) const {
    const std::size_t first = std::min(units_.find(state, from), kUnits);
    const std::size_t end = std::min(units_.find_first_not_of(state, first), kUnits);
    return {kHeapStart + (256 * first), 256 * (end - first)};
  }

  [[nodiscard]] std::size_t largest_free() const {
    std::size_t largest = 0;
    for (Extent free = run(kFree, 0); free.bytes > 0;
         free = run(kFree, (free.end() - kHeapStart) / 256)) {
      largest = std::max(largest, free.bytes);
    }
    return largest;
  }

 private:
  std::string units_ = std::string(kUnits, kAway);
};

struct HeapTrial {
  void apply(unsigned kind, std::size_t number) {
    const std::size_t bytes = 256 * (1 + (number % 150));
    const bool fits = model.largest_free() >= bytes;
    if (kind < 2) {
      Extent away = model.run(HeapModel::kAway, number % HeapModel::kUnits);
      away.bytes = std::min(away.bytes, 2 * bytes);
      if (away.bytes > 0) heap.add_free(away);
      model.change(away, HeapModel::kAway, HeapModel::kFree);
    } else if (kind < 5) {
      const Address address = heap.allocate(bytes);
      RC_ASSERT((address != 0) == fits);
      if (fits)
        RC_ASSERT(
            model.change({address, live[address] = bytes}, HeapModel::kFree, HeapModel::kLive));
    } else if (kind == 5) {
      const auto taken = heap.take_fit(bytes);
      RC_ASSERT(taken.has_value() == fits);
      if (taken)
        RC_ASSERT(taken->bytes == bytes &&
                  model.change(*taken, HeapModel::kFree, HeapModel::kAway));
    } else if (!live.empty()) {
      const auto block =
          live.extract(std::next(live.begin(), static_cast<long>(number % live.size())));
      end_block({block.key(), block.mapped()}, kind == 6);
    }
    RC_ASSERT(heap.largest_free() == model.largest_free());
  }

  void end_block(Extent block, bool take) {
    RC_ASSERT(heap.free(block.address + 1) == 0U);
    const bool whole =
        take ? heap.take_live(block.address) == block : heap.free(block.address) == block.bytes;
    RC_ASSERT(whole);
    RC_ASSERT(heap.free(block.address) == 0U);
    model.change(block, HeapModel::kLive, take ? HeapModel::kAway : HeapModel::kFree);
  }

  Heap heap;
  HeapModel model;
  std::map<Address, std::size_t> live;
};

}  // namespace

TEST(Heaps, AgreeWithAMapOfEveryUnit) {
  EXPECT_TRUE(rc::check([](const std::vector<std::pair<unsigned, std::size_t>>& calls) {
    HeapTrial trial;
    for (const auto& [kind, number] : calls) trial.apply(kind % 9, number);
    for (const Extent& free : trial.heap.take_all_free())
      RC_ASSERT(trial.model.change(free, HeapModel::kFree, HeapModel::kAway));
    for (const Extent& live : trial.heap.take_all_live())
      RC_ASSERT(trial.model.change(live, HeapModel::kLive, HeapModel::kAway));
    RC_ASSERT(trial.model.run(HeapModel::kAway, 0).bytes == 256 * HeapModel::kUnits);
  }));
}

TEST(Heaps, KnowWhatTouchesAnAbsentRange) {
  Heap heap;
  heap.add_free({kHeapStart, 512});
  heap.add_free({kHeapStart + 2048, 768});
  const Extent gap{kHeapStart + 512, 1536};
  EXPECT_EQ(heap.free_before(gap), 512U);
  EXPECT_EQ(heap.free_after(gap), 768U);
  EXPECT_EQ(heap.free_before({gap.address + 256, 256}) + heap.free_after({gap.address + 256, 256}),
            0U);
  EXPECT_TRUE(heap.take_around(gap) == (Extent{kHeapStart, 2816}));
  EXPECT_FALSE(heap.has_free());
}

TEST(Heaps, StartMultiplesOfAPieceOnOneAndTakeTheLargestSize) {
  Heap heap;
  heap.add_free({kHeapStart, 5 * kMiB});
  EXPECT_EQ(heap.allocate(256), kHeapStart);
  EXPECT_EQ(heap.allocate(2 * kMiB), kHeapStart + (2 * kMiB));
  EXPECT_EQ(heap.allocate(kLargestBlock), 0U);
  heap.add_free({2 * kHeapStart, kLargestBlock});
  EXPECT_EQ(heap.allocate(kLargestBlock), 2 * kHeapStart);
}

}  // namespace vramp::test
