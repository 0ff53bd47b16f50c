#include "python/shared_objects.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/held.hpp"
#include "python/memory.hpp"
#include "python/tensor.hpp"
#include "vramp/barrier.hpp"
#include "vramp/resident.hpp"
#include "vramp/shared_buffer.hpp"
#include "vramp/shared_event.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

Others others_of(bool read_only) { return read_only ? Others::read : Others::write; }

struct KeptBuffer {
  std::shared_ptr<void> source;  // The array that was published, which goes last.
  SharedBuffer buffer;
};

std::shared_ptr<void> keep_alive(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* kept) {
            if (Py_IsInitialized() == 0) return;
            const GilHeld held;
            Py_DECREF(kept);
          }};
}

nb::object tensor_of(const std::string& name, const SharedBuffer& buffer,
                     std::shared_ptr<void> source = nullptr) {
  return view_as_tensor({name, buffer.device(), buffer.data(), buffer.type(), buffer.read_only()},
                        std::make_shared<KeptBuffer>(KeptBuffer{std::move(source), buffer}));
}

void bind_buffers(nb::module_& module) {
  module.def("create_buffer", [](const std::string& name, const std::string& device,
                                 const PyType& type, bool read_only, bool keep, bool exist_ok) {
    return tensor_of(name, without_gil([&](const Deadline& deadline) {
                       return SharedBuffer::create(name, Device::open(device), array_type(type),
                                                   others_of(read_only),
                                                   {lifetime_of(keep), exist_ok, deadline});
                     }));
  });
  module.def("publish_buffer", [](const std::string& name, std::uintptr_t address,
                                  const PyType& type, bool read_only, nb::handle array) {
    return tensor_of(name, without_gil([&](const Deadline& deadline) {
                       return SharedBuffer::publish(name, reinterpret_cast<void*>(address),
                                                    array_type(type), others_of(read_only),
                                                    deadline);
                     }),
                     keep_alive(array));
  });
  module.def(
      "open_buffer",
      [](const std::string& name, double wait, const std::optional<PyType>& type) {
        return tensor_of(name, *opened(wait, type, [&](const OpenOptions& options) {
                                  return SharedBuffer::open(name, options);
                                }).get());
      },
      nb::arg(), nb::arg(), nb::arg().none());
  module.def("set_process_failing", detail::set_process_failing);
  module.def("drop", [](const std::string& name) {
    without_gil([&](const Deadline& deadline) { drop(name, deadline); });
  });
}

void bind_event(nb::module_& module) {
  using Self = Held<SharedEvent>;
  nb::class_<Self>(module, "SharedEvent")
      .def_static("create",
                  [](const std::string& name, bool keep, bool exist_ok) {
                    return Self(without_gil([&](const Deadline& deadline) {
                      return SharedEvent::create(name, {lifetime_of(keep), exist_ok, deadline});
                    }));
                  })
      .def_static("open",
                  [](const std::string& name, double wait) {
                    return opened(wait, {}, [&](const OpenOptions& options) {
                      return SharedEvent::open(name, options);
                    });
                  })
      .def(
          "record",
          [](const Self& self, nb::handle stream) {
            return self.use(
                {}, [view = view_of(stream)](SharedEvent& event, const Deadline& /*deadline*/) {
                  return event.record(view);
                });
          },
          nb::arg().none())
      .def(
          "wait",
          [](const Self& self, nb::handle stream, std::uint64_t number, Seconds timeout) {
            self.use(timeout,
                     [&, view = view_of(stream)](SharedEvent& event, const Deadline& deadline) {
                       view.empty() ? event.synchronize(number, deadline)
                                    : event.wait(view, number, deadline);
                     });
          },
          nb::arg().none(), nb::arg(), nb::arg().none())
      .def("count", [](const Self& self) { return self.get()->count(); })
      .def("done", [](const Self& self) { return self.get()->done(); })
      .def("close", &Self::close);
}

void bind_barrier(nb::module_& module) {
  using Self = Held<Barrier>;
  nb::class_<Self>(module, "Barrier")
      .def_static("create",
                  [](const std::string& name, std::size_t parties, bool keep, bool exist_ok) {
                    return Self(without_gil([&](const Deadline& deadline) {
                      return Barrier::create(name, parties,
                                             {lifetime_of(keep), exist_ok, deadline});
                    }));
                  })
      .def_static("open",
                  [](const std::string& name, double wait) {
                    return opened(wait, {}, [&](const OpenOptions& options) {
                      return Barrier::open(name, options);
                    });
                  })
      .def(
          "wait",
          [](const Self& self, Seconds timeout, bool spin) {
            self.use(timeout, [&](Barrier& barrier, const Deadline& deadline) {
              barrier.wait(deadline, wait_of(spin));
            });
          },
          nb::arg().none(), nb::arg())
      .def("cancel", [](const Self& self) { self.get()->cancel(); })
      .def("reset", [](const Self& self) { (*self.get()).reset(); })
      .def("parties", [](const Self& self) { return self.get()->parties(); })
      .def("close", &Self::close);
}

}  // namespace

void bind_sharing(nb::module_& module) {
  bind_buffers(module);
  bind_event(module);
  bind_barrier(module);
}

}  // namespace vramp::python
