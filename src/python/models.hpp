#pragma once

#include <nanobind/nanobind.h>

#include <filesystem>

#include "python/gil.hpp"
#include "vramp/device.hpp"

namespace vramp::python {

void bind_models(nanobind::module_& module);
void bind_bundles(nanobind::module_& module);

inline std::filesystem::path path_of(const nanobind::bytes& encoded) {
  return std::string(encoded.c_str(), encoded.size());
}

/// Runs `load(path, device, deadline)` without the GIL.
template <class Load>
auto with_model(const nanobind::bytes& encoded_path, const std::string& device, Load load) {
  const std::filesystem::path path = path_of(encoded_path);
  return without_gil(
      [&](const Deadline& deadline) { return load(path, Device::open(device), deadline); });
}

}  // namespace vramp::python
