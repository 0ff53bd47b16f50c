// Resident bundles.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "model/hub_cache.hpp"
#include "model/kept.hpp"
#include "model/resident_model.hpp"
#include "python/files.hpp"
#include "python/models.hpp"
#include "python/tensor.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

using VariantAndType = std::pair<std::string, std::string>;
using FormAndContent = std::pair<std::string, std::string>;

std::string make_resident(const nb::bytes& model, const std::string& device,
                          const std::string& name, const VariantAndType& reading,
                          const std::string& revision, bool remembers) {
  return with_model(model, device, [&](const auto& path, Device& on, const auto& deadline) {
    return detail::load_as(detail::resolve_hub_id(path, revision), {reading.first, reading.second},
                           name, on, {.deadline = deadline},
                           remembers ? detail::Remember::yes : detail::Remember::if_it_was)
        .bundle.name;
  });
}

nb::dict attach_name(const std::string& name) {
  return to_dict(without_gil([&](const Deadline& deadline) { return attach(name, deadline); }));
}

void park_name(const std::string& name) {
  without_gil([&](const Deadline& deadline) { park(name, deadline); });
}

void wake_name(const std::string& name) {
  without_gil([&](const Deadline& deadline) { wake(name, deadline); });
}

nb::object dict_or_none(std::optional<Bundle> bundle) {
  return bundle ? nb::object(to_dict(std::move(*bundle))) : nb::none();
}

nb::tuple attach_path(const nb::bytes& model, const std::string& device, const std::string& dtype) {
  auto attached =
      with_model(model, device, [&](const auto& path, Device& on, const auto& deadline) {
        return detail::load_and_attach(path, {.dtype = dtype}, on, deadline);
      });
  return nb::make_tuple(to_dict(std::move(attached.bundle)), attached.loaded_as);
}

nb::object attach_path_if_resident(const nb::bytes& model, const std::string& device,
                                   const std::string& dtype) {
  return dict_or_none(
      with_model(model, device, [&](const auto& path, Device& on, const auto& deadline) {
        return detail::attach_if_resident(path, {.dtype = dtype}, on, deadline);
      }));
}

void keep_views(const std::string& name, const std::vector<PyView>& given,
                const std::string& device) {
  const std::vector<TensorView> tensors = to_tensor_views(given);
  without_gil([&](const Deadline& deadline) {
    detail::keep(name, tensors, Device::open(device), deadline);
  });
}

nb::dict keep_derived_views(const nb::bytes& model, const std::string& device,
                            const FormAndContent& key, const std::vector<PyView>& given) {
  const std::vector<TensorView> tensors = to_tensor_views(given);
  return to_dict(with_model(model, device, [&](const auto& path, Device& on, const auto& deadline) {
    return detail::keep_derived({path, key.first, key.second}, tensors, on, deadline);
  }));
}

nb::object attach_derived(const nb::bytes& model, const std::string& device,
                          const FormAndContent& key) {
  return dict_or_none(
      with_model(model, device, [&](const auto& path, Device& on, const auto& deadline) {
        return detail::attach_if_derived({path, key.first, key.second}, on, deadline);
      }));
}

nb::list describe_bundles() {
  nb::list all;
  for (const BundleInfo& one : without_gil(list_bundles)) {
    all.append(nb::make_tuple(one.name, one.device, one.device_uuid,
                              nb::bytes(one.source.c_str(), one.source.native().size()), one.bytes,
                              one.tensors, one.generation, one.users, one.parked));
  }
  return all;
}

}  // namespace

void bind_bundles(nb::module_& module) {
  module.def("load", make_resident)
      .def("attach", attach_name)
      .def("park", park_name)
      .def("wake", wake_name)
      .def("load_and_attach", attach_path)
      .def("attach_if_resident", attach_path_if_resident)
      .def("keep", keep_views)
      .def("keep_derived", keep_derived_views)
      .def("attach_if_derived", attach_derived)
      .def("device_name", [](const std::string& device) { return Device::open(device).name(); })
      .def("bundles", describe_bundles);
}

}  // namespace vramp::python
