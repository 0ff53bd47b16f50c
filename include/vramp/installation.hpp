#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>

#include "vramp/device.hpp"
#include "vramp/error.hpp"

namespace vramp {

/// vramp's pool, on regions.
struct OwnPool {
  std::size_t initial = 0;
  std::optional<std::size_t> maximum{};  ///< Of physical memory; at least 2 MiB.

  friend bool operator==(const OwnPool&, const OwnPool&) = default;
};

/// The driver's stream-ordered pool; only on a GPU. Tags, reservations, and requests with no stream
/// or during a graph capture are still served from regions.
struct DriverPool {
  std::size_t initial = 0;
  std::optional<std::size_t> release_threshold{};  ///< By default it keeps all until trimmed.

  friend bool operator==(const DriverPool&, const DriverPool&) = default;
};

struct ManagerOptions {
  /// Of the live bytes, and of the physical memory in regions, rounded up to 2 MiB.
  std::optional<std::size_t> hard_limit{};
  std::variant<OwnPool, DriverPool> base{};

  friend bool operator==(const ManagerOptions&, const ManagerOptions&) = default;
};

/// Lets parts of a program that each install the manager recognize one another.
struct InstallationIdentity {
  std::array<std::uint8_t, 16> owner{};
  std::uint64_t callback_version = 0;
  std::array<std::uint8_t, 16> partition{};

  friend bool operator==(const InstallationIdentity&, const InstallationIdentity&) = default;
};

struct AllocationFailure {
  Device* device = nullptr;
  std::size_t bytes = 0;
  std::size_t live = 0;
  std::size_t reserved = 0;
  Limit limit = Limit::device;
  int retries = 0;  ///< Of this request, so far.
};

/// Runs on the failing thread with no lock held, and may free, park and trim. Returning true asks
/// for a retry, of which a request gets kMostRetries. Throwing counts as false, and is recorded;
/// only Error (interrupted) passes, and ends the request. Its own requests fail without it.
using FailureCallback = std::function<bool(const AllocationFailure&)>;
inline constexpr int kMostRetries = 8;

struct InstallationRequest {
  ManagerOptions options{};

  /// Kept for the life of the process. Two requests have the same callback if the pointers are
  /// equal.
  std::shared_ptr<const FailureCallback> on_failure{};
  std::optional<InstallationIdentity> identity{};  ///< Needs a callback.
};

enum class InstallationStatus { uninstalled, incomplete, unidentified, callback_panicked, owned };

/// What a further install() can do. However this reads, the manager allocates.
enum class InstallationRetry { installable, retryable, reusable, permanently_unusable };

enum class InstallationCause {
  none,
  current_resource_replaced,
  failure_callback_panicked,
  failure_callback_missing,
  identity_missing,
  current_resource_install_failed,
  options_mismatch,  ///< These three are only in the reply to the request that has the fault.
  identity_mismatch,
  callback_binding_mismatch,
};

/// As the enums spell them.
std::string_view to_string(InstallationStatus status) noexcept;
std::string_view to_string(InstallationRetry retry) noexcept;
std::string_view to_string(InstallationCause cause) noexcept;

struct InstallationState {
  std::size_t device_ordinal = 0;
  InstallationStatus status = InstallationStatus::uninstalled;
  InstallationRetry retry = InstallationRetry::installable;
  InstallationCause cause = InstallationCause::none;
  std::optional<ManagerOptions> effective_options{};
  std::optional<InstallationIdentity> identity{};
  std::optional<std::uint64_t> installation_generation{};  ///< Counts up across the process.
  bool failure_callback_installed = false;
  bool current_resource_installed = false;
  bool failure_callback_panicked = false;

  friend bool operator==(const InstallationState&, const InstallationState&) = default;
};

enum class InstallationOutcome { installed, reused };

struct Installation {
  InstallationOutcome outcome = InstallationOutcome::installed;
  InstallationState state;
};

/// Its code is Errc::refused.
class InstallationRefused : public Error {
 public:
  InstallationRefused(const Device& device, const InstallationState& state);

  [[nodiscard]] const InstallationState& state() const noexcept { return state_; }

 private:
  InstallationState state_;
};

/// Gives the device's Manager its options and callback, for good, and makes it the current
/// resource. Blocks from before stay valid, and count. A later call reuses the installation if that
/// is `owned` and the requests are equal; otherwise it throws InstallationRefused. Contradictory
/// options, or no room for the initial size, throw Error and install nothing. Thread-safe.
Installation install(Device& device, const InstallationRequest& request = {});

/// One consistent reading. It creates nothing, not even a CUDA context.
InstallationState installation_state(Device& device);

}  // namespace vramp
