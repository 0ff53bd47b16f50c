#include "vramp/installation.hpp"

#include "base/text.hpp"
#include "device/backend.hpp"
#include "memory/installer.hpp"

namespace vramp {
namespace {

template <class Enum, class Entry, std::size_t kCount>
Entry entry_for(Enum value, const std::array<Entry, kCount>& entries) {
  const auto index = static_cast<std::size_t>(value);
  return index < kCount ? entries[index] : Entry{"unknown"};
}

struct CauseWords {
  std::string_view name;
  std::string_view refusal{};
};

// These tables are in the order of their enums.
constexpr auto kStatusNames = std::to_array<std::string_view>(
    {"uninstalled", "incomplete", "unidentified", "callback_panicked", "owned"});
constexpr auto kRetryNames = std::to_array<std::string_view>(
    {"installable", "retryable", "reusable", "permanently_unusable"});
constexpr auto kCauseWords = std::to_array<CauseWords>({
    {"none"},
    {"current_resource_replaced", "another resource was made current after it was installed"},
    {"failure_callback_panicked", "its failure callback has thrown"},
    {"failure_callback_missing",
     "it is installed without a failure callback, so it cannot be reused"},
    {"identity_missing", "it is installed without an identity, so it cannot be reused"},
    {"current_resource_install_failed", "the current resource did not hand over"},
    {"options_mismatch", "it is installed with other options"},
    {"identity_mismatch", "it is installed under another identity"},
    {"callback_binding_mismatch", "it is installed with another failure callback"},
});

}  // namespace

std::string_view to_string(InstallationStatus status) noexcept {
  return entry_for(status, kStatusNames);
}
std::string_view to_string(InstallationRetry retry) noexcept {
  return entry_for(retry, kRetryNames);
}
std::string_view to_string(InstallationCause cause) noexcept {
  return entry_for(cause, kCauseWords).name;
}

InstallationRefused::InstallationRefused(const Device& device, const InstallationState& state)
    : Error(
          Errc::refused, device.name(),
          detail::text("cannot install the manager of {}: {}{}", device.name(),
                       entry_for(state.cause, kCauseWords).refusal,
                       state.current_resource_installed ? "" : "; it is not the current resource"),
          state.retry == InstallationRetry::retryable
              ? "The manager allocates all the same. The request that installed it can be tried "
                "again."
              : "The manager allocates all the same, with the options that it has."),
      state_(state) {}

Installation install(Device& device, const InstallationRequest& request) {
  return detail::Installer::of(device).install(request);
}

InstallationState installation_state(Device& device) {
  detail::require_own(device);
  const auto* installer = device.backend().services().find<detail::Installer>();
  if (installer != nullptr) return installer->state();
  return {.device_ordinal = static_cast<std::size_t>(device.ordinal())};
}

}  // namespace vramp
