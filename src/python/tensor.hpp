#pragma once

#include <nanobind/nanobind.h>

#include "vramp/bundle.hpp"
#include "vramp/sharing.hpp"

namespace vramp::python {

void bind_tensor(nanobind::module_& module);

struct SharedArray {
  const std::string& name;
  Device& device;
  void* data;
  const ArrayType& type;
  bool read_only;
};

/// A Tensor that holds `owner`.
nanobind::object view_as_tensor(const SharedArray& array, std::shared_ptr<void> owner);

/// {name: Tensor}.
nanobind::dict to_dict(Bundle bundle);

}  // namespace vramp::python
