#include "python/memory.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include "base/text.hpp"
#include "device/waiting.hpp"
#include "memory/allocator.hpp"
#include "python/callbacks.hpp"
#include "python/gil.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

struct PyStream {
  explicit PyStream(Device& on) : device(on), stream(on) {}

  Device& device;
  Stream stream;
};

struct PyResource {
  std::shared_ptr<Resource> shared;
};

std::uintptr_t as_number(void* address) { return reinterpret_cast<std::uintptr_t>(address); }

Device& open_device(const std::string& name) {
  const GilReleased released;
  return Device::open(name);
}

void bind_stream(nb::module_& module) {
  nb::class_<PyStream>(module, "Stream")
      .def("__init__",
           [](PyStream* self, const std::string& device) {
             const GilReleased released;
             new (self) PyStream(Device::open(device));
           })
      .def_prop_ro("device", [](const PyStream& self) { return self.device.name(); })
      .def("synchronize",
           [](const PyStream& self) {
             without_gil([&](const Deadline& deadline) { self.stream.synchronize(deadline); });
           })
      .def("native_handle", [](const PyStream& self, bool never_captured) {
        return as_number(
            self.stream.native_handle(never_captured ? HandleUse::never_captured : HandleUse::any));
      });
}

void bind_resource(nb::module_& module) {
  nb::class_<PyResource>(module, "Resource")
      .def(
          "allocate",
          [](const PyResource& self, std::size_t bytes, nb::handle stream) {
            const StreamView view = view_of(stream);
            const GilReleased released;
            return as_number(self.shared->allocate(bytes, view));
          },
          nb::arg("nbytes"), nb::arg("stream").none())
      .def(
          "deallocate",
          [](const PyResource& self, std::uintptr_t address, std::size_t bytes, nb::handle stream) {
            const StreamView view = view_of(stream);
            const GilReleased released;
            if (const auto code =
                    self.shared->deallocate(reinterpret_cast<void*>(address), bytes, view)) {
              throw Error(code, "", detail::text("cannot free {:#x}: {}", address, code.message()));
            }
          },
          nb::arg("address"), nb::arg("nbytes"), nb::arg("stream").none())
      .def("remaining",
           [](const PyResource& self) {
             return dynamic_cast<const Reservation&>(*self.shared).remaining();
           })
      .def("is_manager",
           [](const PyResource& self) {
             return dynamic_cast<const Manager*>(self.shared.get()) != nullptr;
           })
      .def("bridge", [](const PyResource& self) { return bridge_of(*self.shared); });

  module.def("resource_over", [](nb::handle bridge) { return PyResource{to_resource(bridge)}; });
  module.def("current_resource", [](const std::string& device) {
    return PyResource{current_resource(open_device(device))};
  });
  module.def("set_current_resource", [](const std::string& device, const PyResource& resource) {
    const GilReleased released;
    return PyResource{set_current_resource(Device::open(device), resource.shared)};
  });
}

nb::tuple statistics_of(const Manager& manager) {
  const Statistics all =
      without_gil([&](const Deadline& /*deadline*/) { return manager.statistics(); });
  nb::dict tags;
  for (const auto& [name, tag] : all.tags) {
    tags[nb::bytes(name.data(), name.size())] =
        nb::make_tuple(tag.live, tag.peak, tag.reserved, tag.parked);
  }
  return nb::make_tuple(all.live, all.peak, all.reserved, all.largest_free, tags);
}

struct PyManager {
  Manager& get;
};

void bind_manager(nb::module_& module) {
  nb::class_<PyManager>(module, "Manager")
      .def("__init__",
           [](PyManager* self, const std::string& device) {
             new (self) PyManager{Manager::of(open_device(device))};
           })
      .def_prop_ro("device",
                   [](const PyManager& self) { return self.get.allocator().device().name(); })
      .def("as_resource",
           [](const PyManager& self) { return PyResource{{std::shared_ptr<void>(), &self.get}}; })
      .def(
          "allocate",
          [](const PyManager& self, std::size_t bytes, nb::handle stream, const std::string& tag) {
            const StreamView view = view_of(stream);
            return without_gil([&](const Deadline& deadline) {
              return as_number(self.get.allocate(bytes, view, {tag, deadline}));
            });
          },
          nb::arg("nbytes"), nb::arg("stream").none(), nb::arg("tag"))
      .def("reserve",
           [](const PyManager& self, std::size_t bytes, const std::string& tag) {
             return without_gil([&](const Deadline& deadline) {
               return PyResource{
                   std::make_shared<Reservation>(self.get.reserve(bytes, {tag, deadline}))};
             });
           })
      .def("park",
           [](const PyManager& self, const std::string& tag, const nb::bytes& encoded_folder) {
             const std::string folder(encoded_folder.c_str(), encoded_folder.size());
             without_gil([&](const Deadline& deadline) { self.get.park(tag, folder, deadline); });
           })
      .def("discard",
           [](const PyManager& self, const std::string& tag) {
             without_gil([&](const Deadline& deadline) { self.get.discard(tag, deadline); });
           })
      .def("wake",
           [](const PyManager& self, const std::string& tag) {
             without_gil([&](const Deadline& deadline) { self.get.wake(tag, deadline); });
           })
      .def("require_awake",
           [](const PyManager& self, const std::string& tag) {
             const detail::Allocator::KeptAwake checked(self.get.allocator(), tag);
           })
      .def("trim",
           [](const PyManager& self) {
             return without_gil([&](const Deadline& deadline) { return self.get.trim(deadline); });
           })
      .def("statistics", [](const PyManager& self) { return statistics_of(self.get); });
}

void synchronize(const std::string& device_name, nb::handle stream) {
  const StreamView view = view_of(stream);
  without_gil([&](const Deadline& deadline) {
    Device& device = Device::open(device_name);
    if (view.state() != nullptr) {
      detail::await(device, *view.state()->backend, deadline);
    } else {
      detail::await(device, *device.backend().borrow_stream(view.native_handle()), deadline);
    }
  });
}

/// Something with __dlpack__ that keeps `owner` alive.
nb::object view_bytes(const std::string& device_name, std::uintptr_t address, std::size_t bytes,
                      nb::handle owner) {
  const Device& device = open_device(device_name);
  const int type =
      device.kind() == DeviceKind::cuda ? nb::device::cuda::value : nb::device::cpu::value;
  return nb::ndarray<nb::array_api>(reinterpret_cast<void*>(address), 1, &bytes, owner, nullptr,
                                    nb::dtype<std::uint8_t>(), type, device.ordinal())
      .cast(nb::rv_policy::reference);
}

}  // namespace

StreamView view_of(nb::handle stream) {
  if (stream.is_none()) return {};
  if (nb::isinstance<PyStream>(stream)) return nb::cast<PyStream&>(stream).stream;
  return StreamView::native(reinterpret_cast<void*>(nb::cast<std::uintptr_t>(stream)));
}

void bind_memory(nb::module_& module) {
  bind_stream(module);
  bind_resource(module);
  bind_manager(module);
  module.def("synchronize", synchronize);
  module.def("view_bytes", view_bytes);
}

}  // namespace vramp::python
