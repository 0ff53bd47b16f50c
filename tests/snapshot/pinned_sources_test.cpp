#include "snapshot/pinned_sources.hpp"

#include "base/sizes.hpp"
#include "support/support.hpp"

namespace vramp::test {
namespace {

std::shared_ptr<PinnedSources::Source> offer(PinnedSources& sources, const Descriptor& file,
                                             bool is_copy) {
  auto source = sources.add({stamp_of(file, "file"), is_copy}, duplicate(file.get(), "file"));
  sources.await_offer();
  return source;
}

Descriptor filled_file(std::string_view contents) {
  Descriptor file = create_memory_file("source", contents.size());
  write_at(file.get(), bytes_of(contents), 0, "source");
  return file;
}

}  // namespace

using WorkersSources = OnEachDevice;
VRAMP_ON_EACH_DEVICE(WorkersSources);

TEST_P(WorkersSources, ArePinnedOnceAndForAsLongAsAClientHoldsThem) {
  PinnedSources sources;
  const std::string contents = random_bytes(kMiB + 5);
  const Descriptor file = filled_file(contents);
  auto first = offer(sources, file, false);
  auto second = offer(sources, file, false);
  EXPECT_TRUE(sources.pin_next(device(), kGiB));
  EXPECT_FALSE(sources.pin_next(device(), kGiB));
  first = nullptr;
  EXPECT_EQ(sources.keep_to_the_limit(kGiB), contents.size());

  const Region region = Region::create(device(), 2 * kMiB);
  const auto stream = device().backend().create_stream();
  stream->copy_all(CopyKind::upload,
                   sources.pinned(*second)->copies_to({region.data(), kMiB + 2}, 3));
  stream->synchronize();
  EXPECT_TRUE(read_back(device(), region.data(), kMiB + 2) == contents.substr(3));
  EXPECT_THROW(std::ignore = sources.pinned(*second)->copies_to({region.data(), kMiB + 2}, 4),
               Error);
  second = nullptr;
  EXPECT_EQ(sources.keep_to_the_limit(kGiB), 0U);
}

TEST_P(WorkersSources, StayUnderHalfOfTheAvailableMemory) {
  PinnedSources sources;
  const Descriptor model = filled_file(random_bytes(2 * kMiB));
  const Descriptor copy = filled_file(random_bytes(kMiB));
  const std::array held{offer(sources, model, false), offer(sources, copy, true)};
  const auto pin_all = [&](std::uint64_t available) {
    offer(sources, model, false);
    offer(sources, copy, true);
    while (sources.pin_next(device(), available)) {
    }
    return sources.keep_to_the_limit(available);
  };
  EXPECT_EQ(pin_all(kMiB - 2), 0U);
  EXPECT_EQ(pin_all(kMiB), kMiB);  // The copy's own megabyte would be available without it.
  EXPECT_EQ(pin_all(5 * kMiB), 3 * kMiB);
  EXPECT_EQ(sources.keep_to_the_limit((5 * kMiB) - 2), 2 * kMiB);
  EXPECT_EQ(sources.keep_to_the_limit(3 * kMiB), 0U);
  EXPECT_FALSE(sources.pin_next(device(), kGiB));
}

}  // namespace vramp::test
