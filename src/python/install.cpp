#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <cstring>

#include "python/callbacks.hpp"
#include "python/gil.hpp"
#include "python/memory.hpp"

// Values cross as tuples; vramp/_installation.py gives them their names.

namespace nb = nanobind;

namespace vramp::python {
namespace {

using Bound = std::optional<std::size_t>;

/// The hard limit, whether the base is the driver's, its initial size, and its other setting.
using OptionsTuple = std::tuple<Bound, bool, std::size_t, Bound>;
using IdentityTuple = std::tuple<nb::bytes, std::uint64_t, nb::bytes>;
using Fingerprint = decltype(InstallationIdentity::owner);

struct PyCallback {
  std::shared_ptr<const FailureCallback> shared;
};

ManagerOptions from_tuple(const OptionsTuple& options) {
  const auto& [hard_limit, drivers, initial, bound] = options;
  if (drivers) return {hard_limit, DriverPool{initial, bound}};
  return {hard_limit, OwnPool{initial, bound}};
}

OptionsTuple to_tuple(const ManagerOptions& options) {
  if (const auto* own = std::get_if<OwnPool>(&options.base))
    return {options.hard_limit, false, own->initial, own->maximum};
  const auto& driver = std::get<DriverPool>(options.base);
  return {options.hard_limit, true, driver.initial, driver.release_threshold};
}

Fingerprint to_fingerprint(const nb::bytes& bytes) {
  Fingerprint fingerprint{};
  if (bytes.size() != fingerprint.size()) throw nb::value_error("a fingerprint has 16 bytes");
  std::memcpy(fingerprint.data(), bytes.data(), fingerprint.size());
  return fingerprint;
}

nb::tuple to_tuple(const InstallationState& state) {
  const auto as_bytes = [](const Fingerprint& raw) { return nb::bytes(raw.data(), raw.size()); };
  std::optional<OptionsTuple> options;
  std::optional<IdentityTuple> identity;
  if (state.effective_options) options = to_tuple(*state.effective_options);
  if (const auto& given = state.identity)
    identity = {as_bytes(given->owner), given->callback_version, as_bytes(given->partition)};
  return nb::make_tuple(state.device_ordinal, to_string(state.status), to_string(state.retry),
                        to_string(state.cause), options, identity, state.installation_generation,
                        state.failure_callback_installed, state.current_resource_installed,
                        state.failure_callback_panicked);
}

/// Returns the outcome, or "refused", the state, and the refusal's message.
nb::tuple try_to_install(const std::string& device, const OptionsTuple& options,
                         const PyCallback* on_failure,
                         const std::optional<IdentityTuple>& identity) {
  InstallationRequest request{from_tuple(options),
                              on_failure != nullptr ? on_failure->shared : nullptr};
  if (identity) {
    const auto& [owner, version, partition] = *identity;
    request.identity = {to_fingerprint(owner), version, to_fingerprint(partition)};
  }
  try {
    const auto [outcome, state] = without_gil(
        [&](const Deadline& /*deadline*/) { return install(Device::open(device), request); });
    return nb::make_tuple(outcome == InstallationOutcome::reused ? "reused" : "installed",
                          to_tuple(state), "");
  } catch (const InstallationRefused& refusal) {
    return nb::make_tuple("refused", to_tuple(refusal.state()), refusal.what());
  }
}

}  // namespace

void bind_installation(nb::module_& module) {
  nb::class_<PyCallback>(module, "Callback")
      .def("__init__",
           [](PyCallback* self, nb::handle function) {
             new (self) PyCallback{to_failure_callback(function)};
           })
      .def("is_installed", [](const PyCallback& self) { return self.shared.use_count() > 1; });
  module.def("install", try_to_install, nb::arg("device"), nb::arg("options"),
             nb::arg("on_failure").none(), nb::arg("identity").none());
  module.def("installation_state", [](const std::string& device) {
    return to_tuple(without_gil(
        [&](const Deadline& /*deadline*/) { return installation_state(Device::open(device)); }));
  });
}

}  // namespace vramp::python
