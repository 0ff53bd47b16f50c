#include <future>
#include <latch>

#include "support/fresh_device.hpp"

namespace vramp::test {
using Status = InstallationStatus;
using Retry = InstallationRetry;
using Cause = InstallationCause;

/// Somebody else's allocator.
struct OtherResource final : Resource {
  void* allocate(std::size_t /*bytes*/, StreamView /*stream*/) override { return this; }
  std::error_code deallocate(void* /*address*/, std::size_t /*bytes*/,
                             StreamView /*stream*/) noexcept override {
    return {};
  }
  Handover hand_over() override { return answer(); }

  std::function<Handover()> answer = [] { return Handover::granted; };
};

namespace {

std::shared_ptr<const FailureCallback> new_callback() {
  return std::make_shared<const FailureCallback>(
      [](const AllocationFailure& /*failure*/) -> bool { throw std::logic_error("a bug"); });
}

auto summary(const InstallationState& state) {
  return std::tuple(state.status, state.retry, state.cause);
}

}  // namespace

class Installations : public OnFreshDevice {
 protected:
  InstallationState state() { return installation_state(device()); }

  InstallationState refusal_of(const InstallationRequest& other) {
    try {
      install(device(), other);
    } catch (const InstallationRefused& refusal) {
      EXPECT_EQ(refusal.code(), Errc::refused);
      return refusal.state();
    }
    throw std::logic_error("it was not refused");
  }

  /// For each state that no later request can reuse.
  void expect_unusable(Status status, Cause cause) {
    EXPECT_EQ(summary(state()), std::tuple(status, Retry::permanently_unusable, cause));
    EXPECT_EQ(refusal_of(request), state());
    EXPECT_NE(manager().allocate(1, {}), nullptr);
  }

  InstallationRequest request{{.hard_limit = 8 * kMiB, .base = OwnPool{2 * kMiB, 4 * kMiB}},
                              new_callback(),
                              InstallationIdentity{{1, 2}, 3, {4, 5}}};
  std::shared_ptr<OtherResource> other_resource = std::make_shared<OtherResource>();
};
VRAMP_ON_EACH_DEVICE(Installations);

TEST_P(Installations, AreInspectedWithoutCreatingAnything) {
  EXPECT_THAT(state(),
              testing::FieldsAre(0, Status::uninstalled, Retry::installable, Cause::none,
                                 std::nullopt, std::nullopt, std::nullopt, false, false, false));
  EXPECT_EQ(device().backend().services().find<Manager>(), nullptr);
}

TEST_P(Installations, ReportAllTenFieldsAndAreReused) {
  const Installation first = install(device(), request);
  EXPECT_EQ(first.outcome, InstallationOutcome::installed);
  EXPECT_THAT(first.state,
              testing::FieldsAre(0, Status::owned, Retry::reusable, Cause::none, request.options,
                                 request.identity, testing::Gt(0U), true, true, false));
  const Installation second = install(device(), request);
  EXPECT_EQ(second.outcome, InstallationOutcome::reused);
  EXPECT_EQ(second.state, first.state);
  EXPECT_EQ(state(), first.state);
  EXPECT_GT(install(*fresh_device("host")).state.installation_generation,
            first.state.installation_generation);
}

TEST_P(Installations, FollowImplicitUse) {
  void* block = current_resource(device())->allocate(100, {});
  write(block, "earlier");
  EXPECT_EQ(state().status, Status::uninstalled);
  EXPECT_EQ(install(device(), request).outcome, InstallationOutcome::installed);
  EXPECT_TRUE(holds(block, "earlier"));
  EXPECT_FALSE(manager().deallocate(block, {}));
}

TEST_P(Installations, NameAMismatchOnlyInItsReply) {
  const InstallationState owned = install(device(), request).state;
  const auto expect_refusal = [&](const InstallationRequest& other, Cause cause) {
    InstallationState expected = owned;
    expected.cause = cause;
    EXPECT_EQ(refusal_of(other), expected);
    EXPECT_EQ(state(), owned);
  };
  expect_refusal({{}, request.on_failure, request.identity}, Cause::options_mismatch);
  expect_refusal({request.options, request.on_failure}, Cause::identity_mismatch);
  for (const InstallationIdentity identity :
       {InstallationIdentity{{9}, 3, {4, 5}}, {{1, 2}, 9, {4, 5}}, {{1, 2}, 3, {9}}}) {
    expect_refusal({request.options, request.on_failure, identity}, Cause::identity_mismatch);
  }
  expect_refusal({request.options, new_callback(), request.identity},
                 Cause::callback_binding_mismatch);
}

TEST_P(Installations, WithoutACallbackAreUnidentified) {
  EXPECT_FALSE(install(device()).state.failure_callback_installed);
  expect_unusable(Status::unidentified, Cause::failure_callback_missing);
}

TEST_P(Installations, WithoutAnIdentityAreUnidentified) {
  install(device(), {.on_failure = request.on_failure});
  expect_unusable(Status::unidentified, Cause::identity_missing);
}

TEST_P(Installations, RecordAPanicAndThenAReplacement) {
  install(device(), request);
  EXPECT_THROW(manager().allocate(kGiB, {}), OutOfMemory);
  expect_unusable(Status::callback_panicked, Cause::failure_callback_panicked);

  EXPECT_EQ(set_current_resource(device(), other_resource).get(), &manager());
  EXPECT_EQ(current_resource(device()), other_resource);
  EXPECT_FALSE(state().current_resource_installed);
  expect_unusable(Status::incomplete, Cause::current_resource_replaced);

  EXPECT_EQ(set_current_resource(device(), nullptr), other_resource);
  EXPECT_TRUE(state().current_resource_installed && state().failure_callback_panicked);
  expect_unusable(Status::incomplete, Cause::current_resource_replaced);
}

TEST_P(Installations, AreRetriedUntilTheCurrentResourceHandsOver) {
  set_current_resource(device(), other_resource);
  other_resource->answer = [&] {
    EXPECT_EQ(state().status, Status::uninstalled) << "nothing shows before the end";
    message_of(Errc::refused, [&] { install(device(), request); });
    return Handover::not_now;
  };
  const InstallationState first = refusal_of(request);
  EXPECT_EQ(summary(first), std::tuple(Status::incomplete, Retry::retryable,
                                       Cause::current_resource_install_failed));
  EXPECT_FALSE(first.current_resource_installed);

  other_resource->answer = []() -> Handover { throw std::runtime_error("busy"); };
  EXPECT_EQ(refusal_of(request), first);
  EXPECT_EQ(refusal_of({}).cause, Cause::options_mismatch);
  message_of(Errc::refused, [&] { set_current_resource(device(), nullptr); });
  EXPECT_EQ(current_resource(device()), other_resource);

  other_resource->answer = [] { return Handover::granted; };
  const Installation done = install(device(), request);
  EXPECT_EQ(done.outcome, InstallationOutcome::installed);
  EXPECT_EQ(done.state.status, Status::owned);
  EXPECT_EQ(done.state.installation_generation, first.installation_generation);
  EXPECT_EQ(current_resource(device()).get(), &manager());
}

TEST_P(Installations, EndWhereTheCurrentResourceNeverHandsOver) {
  set_current_resource(device(), other_resource);
  other_resource->answer = [] { return Handover::never; };
  refusal_of(request);
  expect_unusable(Status::incomplete, Cause::current_resource_install_failed);
}

TEST_P(Installations, LeaveNothingAfterABadRequest) {
  const auto expect_bad = [&](const InstallationRequest& bad, const char* reason) {
    EXPECT_THAT(message_of(Errc::invalid_argument, [&] { install(device(), bad); }),
                HasSubstr(reason));
  };
  expect_bad({{kMiB, OwnPool{.initial = 2 * kMiB}}}, "over the hard limit");
  expect_bad({{.base = OwnPool{4 * kMiB, 2 * kMiB}}}, "over the pool's maximum");
  expect_bad({{.base = OwnPool{0, kMiB}}}, "under 2 MiB");
  expect_bad({{.base = DriverPool{2 * kMiB, kMiB}}}, "over the release threshold");
  expect_bad({.identity = request.identity}, "needs a failure callback");
  expect_bad({.on_failure = std::make_shared<const FailureCallback>()}, "is empty");
  if (GetParam() == "host") expect_bad({{.base = DriverPool{}}}, "no driver's pool");
  EXPECT_THROW(install_with({.base = OwnPool{.initial = SIZE_MAX}}), OutOfMemory);
  EXPECT_THROW(install_with({SIZE_MAX, OwnPool{SIZE_MAX, SIZE_MAX}}), OutOfMemory);

  EXPECT_EQ(state(), InstallationState{});
  EXPECT_EQ(manager().statistics().reserved, 0U);
  EXPECT_EQ(install(device(), request).outcome, InstallationOutcome::installed);
}

TEST_P(Installations, HaveOneWinnerAmong32) {
  Device& shared = device();
  std::latch ready(32);
  std::vector<std::future<Installation>> racers;
  while (racers.size() < 32) {
    racers.push_back(std::async(std::launch::async, [&] {
      ready.arrive_and_wait();
      const InstallationState seen = installation_state(shared);
      const Installation reply = install(shared, request);
      EXPECT_TRUE(seen == InstallationState{} || seen == reply.state);
      return reply;
    }));
  }
  int installed = 0;
  for (auto& racer : racers) {
    const Installation reply = racer.get();
    installed += reply.outcome == InstallationOutcome::installed ? 1 : 0;
    EXPECT_EQ(reply.state, state());
  }
  EXPECT_EQ(installed, 1);
  EXPECT_EQ(manager().statistics().reserved, 2 * kMiB);
}

}  // namespace vramp::test
