#include "memory/installer.hpp"

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "memory/allocator.hpp"

namespace vramp::detail {
namespace {

void require_consistent(const Device& device, const InstallationRequest& request) {
  const auto refuse = [&](std::string_view problem) {
    return Error(Errc::invalid_argument, device.name(),
                 text("cannot install a manager on {}: {}", device.name(), problem));
  };
  const auto require_at_most = [&](std::size_t initial, std::optional<std::size_t> bound,
                                   const char* name) {
    if (initial <= bound.value_or(SIZE_MAX)) return;
    throw refuse(
        text("the initial size, {} bytes, is over the {}, {}", initial, name, bound.value_or(0)));
  };
  const ManagerOptions& options = request.options;
  if (const auto* own = std::get_if<OwnPool>(&options.base)) {
    require_at_most(own->initial, options.hard_limit, "hard limit");
    require_at_most(own->initial, own->maximum, "pool's maximum");
    if (own->maximum.value_or(SIZE_MAX) < 2 * kMiB)
      throw refuse("the pool's maximum is under 2 MiB, the least that a device maps");
  } else {
    const auto& driver = std::get<DriverPool>(options.base);
    require_at_most(driver.initial, options.hard_limit, "hard limit");
    require_at_most(driver.initial, driver.release_threshold, "release threshold");
  }
  if (request.on_failure && !*request.on_failure) throw refuse("the failure callback is empty");
  if (request.identity && !request.on_failure) throw refuse("an identity needs a failure callback");
}

InstallationCause mismatch(const InstallationRequest& installed,
                           const InstallationRequest& request) {
  if (request.options != installed.options) return InstallationCause::options_mismatch;
  if (request.identity != installed.identity) return InstallationCause::identity_mismatch;
  if (request.on_failure != installed.on_failure)
    return InstallationCause::callback_binding_mismatch;
  return InstallationCause::none;
}

Handover ask_to_hand_over(Resource& resource) noexcept {
  try {
    return resource.hand_over();
  } catch (...) {
    return Handover::not_now;
  }
}

std::uint64_t next_generation() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

}  // namespace

class Installer::Transaction {
 public:
  explicit Transaction(Installer& installer) : installer_(installer) {
    if (installer.transacting_ == std::this_thread::get_id()) {
      throw Error(Errc::refused, installer.device_.name(),
                  "hand_over() cannot itself install a manager or change the current resource");
    }
    installer.transaction_mutex_.lock();
    installer.transacting_ = std::this_thread::get_id();
  }
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction() {
    installer_.transacting_ = std::thread::id();
    installer_.transaction_mutex_.unlock();
  }

 private:
  Installer& installer_;
};

Installer& Installer::of(Device& device) {
  Manager& manager = Manager::of(device);
  return device.backend().services().get<Installer>(
      [&] { return std::make_shared<Installer>(device, manager); });
}

Installer::Installer(Device& device, Manager& manager)
    : device_(device), manager_(manager), manager_as_resource_(std::shared_ptr<void>(), &manager) {
  record_.current = manager_as_resource_;
}

Installation Installer::install(const InstallationRequest& request) {
  require_consistent(device_, request);
  Record record;  // It outlasts the transaction, since it may hold the last of a resource.
  const Transaction transaction(*this);
  record = read();
  Record next = record;
  if (record.installed) {
    InstallationState state = describe(record);
    if (state.retry == InstallationRetry::permanently_unusable)
      throw InstallationRefused(device_, state);
    if (const auto cause = mismatch(*record.installed, request); cause != InstallationCause::none) {
      state.cause = cause;
      throw InstallationRefused(device_, state);
    }
    if (state.retry == InstallationRetry::reusable) return {InstallationOutcome::reused, state};
  } else {
    manager_.allocator().configure(request.options, request.on_failure);
    next.installed = request;
    next.generation = next_generation();
  }

  next.handover = ask_to_hand_over(*record.current);
  if (next.handover == Handover::granted) next.current = manager_as_resource_;
  publish(next);
  if (next.handover == Handover::granted) return {InstallationOutcome::installed, describe(next)};
  throw InstallationRefused(device_, describe(next));
}

std::shared_ptr<Resource> Installer::replace_current(std::shared_ptr<Resource> resource) {
  if (!resource) resource = manager_as_resource_;
  const Transaction transaction(*this);
  Record record = read();
  if (resource == record.current) return resource;
  if (const Handover answer = ask_to_hand_over(*record.current); answer != Handover::granted) {
    throw Error(
        Errc::refused, device_.name(),
        text("the current resource of {} {}", device_.name(),
             answer == Handover::never ? "will never hand over" : "does not hand over now"));
  }
  record.replaced = record.replaced || (record.installed && resource.get() != &manager_);
  std::swap(record.current, resource);
  publish(std::move(record));
  return resource;
}

InstallationState Installer::describe(const Record& record) const {
  InstallationState state{.device_ordinal = static_cast<std::size_t>(device_.ordinal())};
  if (!record.installed) return state;
  state.effective_options = record.installed->options;
  state.identity = record.installed->identity;
  state.installation_generation = record.generation;
  state.failure_callback_installed = record.installed->on_failure != nullptr;
  state.current_resource_installed = record.current.get() == &manager_;
  state.failure_callback_panicked = manager_.allocator().callback_threw();

  using Status = InstallationStatus;
  using Retry = InstallationRetry;
  using Cause = InstallationCause;
  const auto with = [&](Status status, Cause cause, Retry retry = Retry::permanently_unusable) {
    state.status = status;
    state.cause = cause;
    state.retry = retry;
    return state;
  };
  if (record.replaced) return with(Status::incomplete, Cause::current_resource_replaced);
  if (state.failure_callback_panicked)
    return with(Status::callback_panicked, Cause::failure_callback_panicked);
  if (!state.failure_callback_installed)
    return with(Status::unidentified, Cause::failure_callback_missing);
  if (!state.identity) return with(Status::unidentified, Cause::identity_missing);
  if (record.handover == Handover::granted)
    return with(Status::owned, Cause::none, Retry::reusable);
  return with(Status::incomplete, Cause::current_resource_install_failed,
              record.handover == Handover::never ? Retry::permanently_unusable : Retry::retryable);
}

InstallationState Installer::state() const {
  const MutexLock lock(record_mutex_);
  return describe(record_);
}

std::shared_ptr<Resource> Installer::current() const {
  const MutexLock lock(record_mutex_);
  return record_.current;
}

Installer::Record Installer::read() const {
  const MutexLock lock(record_mutex_);
  return record_;
}

void Installer::publish(Record record) {
  const MutexLock lock(record_mutex_);
  std::swap(record_, record);
}

}  // namespace vramp::detail
