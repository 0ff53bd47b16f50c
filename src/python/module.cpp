#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "python/errors.hpp"
#include "python/files.hpp"
#include "python/gil.hpp"
#include "python/memory.hpp"
#include "python/processes.hpp"
#include "python/shared_objects.hpp"
#include "python/tensor.hpp"
#include "vramp/resident.hpp"
#include "vramp/version.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

nb::dict load_tensors(const nb::bytes& encoded_path, const std::string& device,
                      const std::string& tag) {
  const std::string path(encoded_path.c_str(), encoded_path.size());
  return to_dict(without_gil([&](const Deadline& deadline) {
    return load_file(path, Device::open(device), {.deadline = deadline, .tag = tag});
  }));
}

nb::dict attach_tensors(const std::string& name) {
  return to_dict(without_gil([&](const Deadline& deadline) { return attach(name, deadline); }));
}

}  // namespace
}  // namespace vramp::python

NB_MODULE(_core, module) {
  using namespace vramp::python;
  nb::set_leak_warnings(false);  // Tensors that other libraries still hold at exit are no leak.
  register_errors();
  bind_tensor(module);
  bind_memory(module);
  bind_files(module);
  bind_processes(module);
  bind_sharing(module);
  bind_channels(module);
  bind_installation(module);
  bind_torch_allocator(module);
  module.attr("__version__") = vramp::version();
  module.def("load_file", load_tensors, nb::arg("path"), nb::arg("device"), nb::arg("tag"));
  module.def("attach", attach_tensors, nb::arg("name"));
}
