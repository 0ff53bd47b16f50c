#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "python/errors.hpp"
#include "python/files.hpp"
#include "python/memory.hpp"
#include "python/models.hpp"
#include "python/processes.hpp"
#include "python/shared_objects.hpp"
#include "python/tensor.hpp"
#include "vramp/version.hpp"

NB_MODULE(_core, module) {
  using namespace vramp::python;
  nanobind::set_leak_warnings(
      false);  // Tensors that other libraries still hold at exit are no leak.
  register_errors();
  bind_tensor(module);
  bind_models(module);
  bind_bundles(module);
  bind_memory(module);
  bind_files(module);
  bind_processes(module);
  bind_sharing(module);
  bind_channels(module);
  bind_installation(module);
  bind_torch_allocator(module);
  module.attr("__version__") = vramp::version();
}
