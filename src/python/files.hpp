#pragma once

#include <nanobind/nanobind.h>

#include "vramp/save.hpp"

namespace vramp::python {

/// File, Batch, registration and save_file. They take addresses; the package keeps those alive.
void bind_files(nanobind::module_& module);

using PyView = std::tuple<std::string, std::string, std::vector<std::int64_t>, std::uintptr_t>;

std::vector<TensorView> to_tensor_views(const std::vector<PyView>& given);

}  // namespace vramp::python
