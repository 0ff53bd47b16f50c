// Installation.

#include <algorithm>
#include <map>

#include "base/lifetime.hpp"
#include "base/mutex.hpp"
#include "c/boundary.hpp"
#include "vramp/installation.hpp"

using namespace vramp;
using namespace vramp::c;

namespace {

static_assert(VRAMP_OWNED == static_cast<int>(InstallationStatus::owned) &&
              VRAMP_PERMANENTLY_UNUSABLE ==
                  static_cast<int>(InstallationRetry::permanently_unusable) &&
              VRAMP_CAUSE_CALLBACK_BINDING_MISMATCH ==
                  static_cast<int>(InstallationCause::callback_binding_mismatch) &&
              VRAMP_LIMIT_POOL_MAXIMUM == static_cast<int>(Limit::pool_maximum));

std::optional<std::size_t> bound(std::size_t bytes) {
  return bytes == VRAMP_UNLIMITED ? std::nullopt : std::optional(bytes);
}

ManagerOptions from_c(const vramp_manager_options& options) {
  if (options.base == VRAMP_OWN_POOL && !bound(options.release_threshold)) {
    return {bound(options.hard_limit), OwnPool{options.initial, bound(options.maximum)}};
  }
  if (options.base == VRAMP_DRIVER_POOL && !bound(options.maximum)) {
    return {bound(options.hard_limit),
            DriverPool{options.initial, bound(options.release_threshold)}};
  }
  throw Error(Errc::invalid_argument, "options",
              "only VRAMP_OWN_POOL has a maximum, and only VRAMP_DRIVER_POOL a release threshold",
              "Start from VRAMP_DEFAULT_MANAGER_OPTIONS.");
}

vramp_manager_options to_c(const ManagerOptions& options) {
  const std::size_t limit = options.hard_limit.value_or(VRAMP_UNLIMITED);
  if (const auto* own = std::get_if<OwnPool>(&options.base)) {
    return {limit, VRAMP_OWN_POOL, own->initial, own->maximum.value_or(VRAMP_UNLIMITED),
            VRAMP_UNLIMITED};
  }
  const auto& driver = std::get<DriverPool>(options.base);
  return {limit, VRAMP_DRIVER_POOL, driver.initial, VRAMP_UNLIMITED,
          driver.release_threshold.value_or(VRAMP_UNLIMITED)};
}

vramp_installation_state to_c(const InstallationState& state) {
  const InstallationIdentity identity = state.identity.value_or(InstallationIdentity{});
  vramp_installation_state result{state.device_ordinal,
                                  static_cast<vramp_installation_status>(state.status),
                                  static_cast<vramp_installation_retry>(state.retry),
                                  static_cast<vramp_installation_cause>(state.cause),
                                  to_c(state.effective_options.value_or(ManagerOptions{})),
                                  state.identity.has_value(),
                                  {{}, identity.callback_version, {}},
                                  state.installation_generation.value_or(0),
                                  state.failure_callback_installed,
                                  state.current_resource_installed,
                                  state.failure_callback_panicked};
  std::copy(identity.owner.begin(), identity.owner.end(), result.identity.owner);
  std::copy(identity.partition.begin(), identity.partition.end(), result.identity.partition);
  return result;
}

/// So that the same function and user data make the same callback.
struct BoundCallbacks {
  vramp::detail::Mutex mutex;
  std::map<std::pair<std::uintptr_t, void*>, std::weak_ptr<const FailureCallback>> known
      GUARDED_BY(mutex);
};

std::shared_ptr<const FailureCallback> bind_callback(vramp_failure_callback function, void* user) {
  auto& all = detail::process_local<BoundCallbacks>();
  const vramp::detail::MutexLock lock(all.mutex);
  std::erase_if(all.known, [](const auto& entry) { return entry.second.expired(); });
  auto& known = all.known[{reinterpret_cast<std::uintptr_t>(function), user}];
  if (auto callback = known.lock()) return callback;
  auto callback = std::make_shared<const FailureCallback>([=](const AllocationFailure& failure) {
    const vramp_allocation_failure told{handle_of(*failure.device),
                                        failure.bytes,
                                        failure.live,
                                        failure.reserved,
                                        static_cast<vramp_limit>(failure.limit),
                                        failure.retries};
    const int answer = function(&told, user);
    if (answer < 0) throw std::runtime_error("the failure callback failed");
    return answer > 0;
  });
  known = callback;
  return callback;
}

InstallationRequest from_c(const vramp_installation_request& request) {
  InstallationRequest result;
  if (request.options != nullptr) result.options = from_c(*request.options);
  if (request.on_failure != nullptr)
    result.on_failure = bind_callback(request.on_failure, request.user);
  if (const vramp_installation_identity* identity = request.identity) {
    result.identity = {std::to_array(identity->owner), identity->callback_version,
                       std::to_array(identity->partition)};
  }
  return result;
}

}  // namespace

vramp_status vramp_install(vramp_device* device, const vramp_installation_request* request,
                           vramp_installation* reply) {
  return guarded([&] {
    try {
      const auto [outcome, state] =
          install(device_of(device), request != nullptr ? from_c(*request) : InstallationRequest{});
      if (reply != nullptr) *reply = {outcome == InstallationOutcome::reused, to_c(state)};
    } catch (const InstallationRefused& refusal) {
      if (reply != nullptr) *reply = {false, to_c(refusal.state())};
      throw;
    }
  });
}

vramp_status vramp_get_installation_state(vramp_device* device, vramp_installation_state* state) {
  return guarded([&] { required(state, "state") = to_c(installation_state(device_of(device))); });
}
