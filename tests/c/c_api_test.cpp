#include <cstring>

#include "support/fresh_device.hpp"
#include "vramp/vramp.h"

namespace vramp::test {
namespace {

constexpr vramp_manager_options kDefaultOptions = VRAMP_DEFAULT_MANAGER_OPTIONS;

/// Counts its calls in `user`, and passes them on to no allocator at all.
struct CountingResource {
  int allocations = 0;
  int destroyed = 0;
  vramp_handover answer = VRAMP_HANDOVER_NOT_NOW;
};

CountingResource& counts_in(void* user) { return *static_cast<CountingResource*>(user); }

constexpr vramp_resource_functions kCountingFunctions{
    [](void* user, size_t bytes, const vramp_stream* /*stream*/, void** address) {
      *address = user;
      ++counts_in(user).allocations;
      return bytes < kMiB ? VRAMP_OK : VRAMP_OUT_OF_MEMORY;
    },
    [](void* user, void* address, size_t /*bytes*/, const vramp_stream* /*stream*/) {
      return address == user ? VRAMP_OK : VRAMP_NOT_ALLOCATED;
    },
    [](void* user) { return counts_in(user).answer; },
    [](void* user) { ++counts_in(user).destroyed; }};

}  // namespace

class CApi : public OnFreshDevice {
 protected:
  vramp_device* handle() { return reinterpret_cast<vramp_device*>(&device()); }
};
VRAMP_ON_EACH_DEVICE(CApi);

TEST_P(CApi, AllocatesReservesAndParks) {
  vramp_stream* stream = nullptr;
  void* block = nullptr;
  ASSERT_EQ(vramp_stream_create(handle(), &stream), VRAMP_OK);
  ASSERT_EQ(vramp_allocate(handle(), 1000, stream, "w", &block), VRAMP_OK);
  EXPECT_EQ(vramp_stream_synchronize(stream), VRAMP_OK);
  write(block, "from C");

  vramp_tag_statistics tag{};
  EXPECT_EQ(vramp_park_tag(handle(), "w", nullptr), VRAMP_OK);
  EXPECT_EQ(vramp_get_tag_statistics(handle(), "w", &tag), VRAMP_OK);
  EXPECT_THAT(tag, testing::FieldsAre(1024, 1024, 0, true));
  std::string names;
  const auto append = [](const char* name, const vramp_tag_statistics* /*statistics*/, void* user) {
    *static_cast<std::string*>(user) += name;
  };
  EXPECT_EQ(vramp_for_each_tag(handle(), append, &names), VRAMP_OK);
  EXPECT_EQ(names, "w");
  vramp_set_timeout(0);
  EXPECT_EQ(vramp_wake_tag(handle(), "w"), VRAMP_TIMED_OUT);
  vramp_set_timeout(-1);
  EXPECT_EQ(vramp_wake_tag(handle(), "w"), VRAMP_OK);
  EXPECT_TRUE(holds(block, "from C"));
  EXPECT_EQ(vramp_discard_tag(handle(), "w"), VRAMP_OK);
  EXPECT_EQ(vramp_deallocate(handle(), block, stream), VRAMP_OK);

  vramp_reservation* reservation = nullptr;
  std::size_t bytes = 0;
  ASSERT_EQ(vramp_reserve(handle(), 4096, nullptr, &reservation), VRAMP_OK);
  EXPECT_EQ(vramp_reservation_allocate(reservation, 1, &block), VRAMP_OK);
  EXPECT_EQ(vramp_reservation_remaining(reservation, &bytes), VRAMP_OK);
  EXPECT_EQ(bytes, 4096U - 256);
  vramp_reservation_destroy(reservation);
  vramp_statistics statistics{};
  EXPECT_EQ(vramp_get_statistics(handle(), &statistics), VRAMP_OK);
  EXPECT_THAT(statistics, testing::FieldsAre(256, 4096, 2 * kMiB, (2 * kMiB) - 256));

  EXPECT_EQ(vramp_deallocate(handle(), block, stream), VRAMP_OK);
  vramp_stream_destroy(stream);
  EXPECT_EQ(vramp_trim(handle(), &bytes), VRAMP_OK);
  EXPECT_EQ(bytes, 2 * kMiB);
}

TEST_P(CApi, TurnsEveryFailureIntoAStatusAndAMessage) {
  int elsewhere = 0;
  void* block = &elsewhere;
  EXPECT_EQ(vramp_allocate(handle(), SIZE_MAX, nullptr, nullptr, &block), VRAMP_OUT_OF_MEMORY);
  EXPECT_EQ(block, nullptr);
  EXPECT_THAT(vramp_last_error(), HasSubstr("the device is full"));
  EXPECT_EQ(vramp_deallocate(handle(), &elsewhere, nullptr), VRAMP_NOT_ALLOCATED);
  EXPECT_THAT(vramp_last_error(), HasSubstr("freed already"));
  EXPECT_EQ(vramp_allocate(nullptr, 1, nullptr, nullptr, &block), VRAMP_INVALID_ARGUMENT);
  EXPECT_STREQ(vramp_last_error(), "`device` is NULL.");
  EXPECT_EQ(vramp_allocate(handle(), 1, nullptr, nullptr, nullptr), VRAMP_INVALID_ARGUMENT);
  EXPECT_EQ(manager().statistics().peak, 0U);
  EXPECT_EQ(vramp_wake_tag(handle(), nullptr), VRAMP_NOT_FOUND);

  ASSERT_EQ(vramp_allocate(handle(), 1, nullptr, "w", &block), VRAMP_OK);
  EXPECT_EQ(vramp_park_tag(handle(), "w", std::string(5000, 'x').c_str()), VRAMP_SYSTEM_ERROR);
  EXPECT_EQ(errno, ENAMETOOLONG);
}

TEST_P(CApi, InstallsReusesAndRecordsACallbackThatFails) {
  vramp_manager_options options = kDefaultOptions;
  options.hard_limit = 4 * kMiB;
  options.release_threshold = 0;
  const vramp_installation_identity identity{{1}, 2, {3}};
  std::vector<vramp_limit> told;
  const auto on_failure = [](const vramp_allocation_failure* failure, void* user) {
    static_cast<std::vector<vramp_limit>*>(user)->push_back(failure->limit);
    return failure->retries == 0 ? 1 : -1;
  };
  vramp_installation_request request{&options, on_failure, &told, &identity};
  vramp_installation reply{};
  EXPECT_EQ(vramp_install(handle(), &request, &reply), VRAMP_INVALID_ARGUMENT);
  options.release_threshold = VRAMP_UNLIMITED;
  for (const bool reused : {false, true}) {
    ASSERT_EQ(vramp_install(handle(), &request, &reply), VRAMP_OK);
    EXPECT_EQ(reply.reused, reused);
    EXPECT_THAT(reply.state,
                testing::FieldsAre(0, VRAMP_OWNED, VRAMP_REUSABLE, VRAMP_CAUSE_NONE,
                                   testing::FieldsAre(4 * kMiB, VRAMP_OWN_POOL, 0, VRAMP_UNLIMITED,
                                                      VRAMP_UNLIMITED),
                                   true, testing::_, testing::Gt(0U), true, true, false));
    EXPECT_EQ(std::memcmp(&reply.state.identity, &identity, sizeof identity), 0);
  }
  request.user = nullptr;
  EXPECT_EQ(vramp_install(handle(), &request, &reply), VRAMP_REFUSED);
  EXPECT_EQ(reply.state.cause, VRAMP_CAUSE_CALLBACK_BINDING_MISMATCH);

  void* block = nullptr;
  EXPECT_EQ(vramp_allocate(handle(), 5 * kMiB, nullptr, nullptr, &block), VRAMP_OUT_OF_MEMORY);
  EXPECT_THAT(told, ElementsAre(VRAMP_LIMIT_HARD_LIMIT, VRAMP_LIMIT_HARD_LIMIT));
  EXPECT_EQ(vramp_get_installation_state(handle(), &reply.state), VRAMP_OK);
  EXPECT_EQ(reply.state.status, VRAMP_CALLBACK_PANICKED);
}

TEST_P(CApi, ReplacesTheCurrentResource) {
  CountingResource counts;
  vramp_resource* mine = nullptr;
  vramp_resource* current = nullptr;
  ASSERT_EQ(vramp_resource_create(&kCountingFunctions, &counts, &mine), VRAMP_OK);
  EXPECT_EQ(vramp_set_current_resource(handle(), mine, nullptr), VRAMP_OK);
  vramp_resource_release(mine);

  void* block = nullptr;
  ASSERT_EQ(vramp_current_resource(handle(), &current), VRAMP_OK);
  EXPECT_EQ(vramp_resource_allocate(current, 1, nullptr, &block), VRAMP_OK);
  EXPECT_EQ(vramp_resource_deallocate(current, block, 1, nullptr), VRAMP_OK);
  EXPECT_EQ(vramp_resource_deallocate(current, current, 1, nullptr), VRAMP_NOT_ALLOCATED);
  EXPECT_THROW(current_resource(device())->allocate(kMiB, {}), OutOfMemory);
  vramp_resource_release(current);
  EXPECT_EQ(counts.allocations, 2);

  EXPECT_EQ(vramp_set_current_resource(handle(), nullptr, nullptr), VRAMP_REFUSED);
  EXPECT_EQ(counts.destroyed, 0);
  counts.answer = VRAMP_HANDOVER_GRANTED;
  EXPECT_EQ(vramp_install(handle(), nullptr, nullptr), VRAMP_OK);
  EXPECT_EQ(counts.destroyed, 1);
}

}  // namespace vramp::test
