#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "device/viewed_stream.hpp"
#include "device/waiting.hpp"
#include "ipc/reader_state.hpp"
#include "ipc/writer_state.hpp"
#include "python/held.hpp"
#include "python/memory.hpp"
#include "python/shared_objects.hpp"
#include "python/tensor.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

const detail::Ring& ring_of(const auto& held) { return held.get()->state().ring; }

/// The slot's own type if `bytes` is all of it, else flat.
nb::object slot_as_tensor(const detail::Ring& ring, const void* data, std::size_t bytes,
                          bool read_only, std::shared_ptr<void> owner) {
  ArrayType type = ring.object.traits().type;
  if (bytes != ring.slot_bytes) {
    if (8 * bytes % bits_per_element(type.dtype) != 0) type.dtype = DType::u8;
    type.shape = {static_cast<std::int64_t>(8 * bytes / bits_per_element(type.dtype))};
  }
  return view_as_tensor({ring.object.name(), ring.device, const_cast<void*>(data), type, read_only},
                        std::move(owner));
}

nb::tuple info_tuple(const MessageInfo& info) {
  return nb::make_tuple(info.bytes, info.sequence, info.missed,
                        std::chrono::duration<double>(info.time.time_since_epoch()).count());
}

/// What both ends have.
template <class End>
nb::class_<Held<End>> bind_end(nb::module_& module, const char* name) {
  using Self = Held<End>;
  return std::move(
      nb::class_<Self>(module, name)
          .def("descriptor", [](const Self& self) { return self.get()->descriptor(); })
          .def("slot_bytes", [](const Self& self) { return self.get()->slot_bytes(); })
          .def("dtype",
               [](const Self& self) {
                 return std::string(to_string(ring_of(self).object.traits().type.dtype));
               })
          .def("shape", [](const Self& self) { return ring_of(self).object.traits().type.shape; })
          .def("device", [](const Self& self) { return ring_of(self).device.name(); })
          .def("close", &Self::close));
}

/// An optional, which is empty only without `waits`.
template <class End>
auto borrow_from(const Held<End>& end, nb::handle stream, bool waits, Seconds timeout) {
  return end.use(timeout, [&, view = view_of(stream)](End& open, const Deadline& deadline) {
    return waits ? std::optional(open.borrow(view, deadline)) : open.try_borrow(view);
  });
}

/// `device` is the channel's, which tells whose default stream is meant.
void finish_stream(nb::handle stream, const std::string& device) {
  without_gil([&, view = view_of(stream)](const Deadline& deadline) {
    Device& channels = Device::open(device);
    Device& owner =
        detail::device_of(view, channels.kind() == DeviceKind::cuda ? &channels : nullptr);
    detail::with_stream(owner, view, [&](detail::BackendStream& queued) {
      detail::await(owner, queued, deadline);
    });
  });
}

void finish_device(const std::string& device) {
  without_gil(
      [&](const Deadline& deadline) { detail::await_device(Device::open(device), deadline); });
}

void bind_writer(nb::module_& module) {
  nb::class_<Held<Draft>>(module, "Draft")
      .def(
          "publish",
          [](Held<Draft>& self, std::size_t bytes, Seconds timeout) {
            return self.finish(timeout, [&](Draft& draft, const Deadline& deadline) {
              return draft.publish(bytes, deadline);
            });
          },
          nb::arg(), nb::arg().none())
      .def("close", &Held<Draft>::close);

  using Self = Held<ChannelWriter>;
  bind_end<ChannelWriter>(module, "ChannelWriter")
      .def_static("create",
                  [](const std::string& name, const std::string& device, const PyType& type,
                     std::size_t slots, bool latest, bool stream_ordered, bool keep, bool spin) {
                    return Self(without_gil([&](const Deadline& deadline) {
                      return ChannelWriter::create(
                          name, Device::open(device), array_type(type),
                          {slots, latest ? ChannelMode::latest : ChannelMode::queue, stream_ordered,
                           lifetime_of(keep), wait_of(spin), deadline});
                    }));
                  })
      .def(
          "borrow",
          [](const Self& self, nb::handle stream, bool waits, Seconds timeout) -> nb::object {
            const detail::Ring& ring = ring_of(self);  // The draft keeps it.
            auto draft = borrow_from(self, stream, waits, timeout);
            if (!draft) return nb::none();
            const nb::object tensor =
                slot_as_tensor(ring, draft->data(), ring.slot_bytes, false, ring.object.payload());
            return nb::make_tuple(Held(std::move(*draft)), tensor);
          },
          nb::arg().none(), nb::arg(), nb::arg().none())
      .def(
          "write",
          [](const Self& self, std::uintptr_t address, std::size_t bytes, Seconds timeout) {
            return self.use(timeout, [&](ChannelWriter& writer, const Deadline& deadline) {
              return writer.write(reinterpret_cast<void*>(address), bytes, deadline);
            });
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def("readers", [](const Self& self) { return self.get()->readers(); })
      .def(
          "await_readers",
          [](const Self& self, std::size_t count, Seconds timeout) {
            self.use(timeout, [&](ChannelWriter& writer, const Deadline& deadline) {
              writer.await_readers(count, deadline);
            });
          },
          nb::arg(), nb::arg().none());
}

void bind_reader(nb::module_& module) {
  nb::class_<Held<Delivery>>(module, "Delivery")
      .def(
          "release",
          [](Held<Delivery>& self, Seconds timeout) {
            self.finish(timeout, [](Delivery& delivery, const Deadline& deadline) {
              delivery.release(deadline);
            });
          },
          nb::arg().none())
      .def("is_held", &Held<Delivery>::is_open);

  using Self = Held<ChannelReader>;
  bind_end<ChannelReader>(module, "ChannelReader")
      .def_static(
          "open",
          [](const std::string& name, double wait, const std::optional<PyType>& type, bool spin) {
            return opened(wait, type, [&](const OpenOptions& options) {
              return ChannelReader::open(name, options, wait_of(spin));
            });
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "borrow",
          [](const Self& self, nb::handle stream, bool waits, Seconds timeout) -> nb::object {
            const detail::Ring& ring = ring_of(self);  // The delivery keeps it.
            auto delivery = borrow_from(self, stream, waits, timeout);
            if (!delivery) return nb::none();
            const MessageInfo info = delivery->info();
            Held held(std::move(*delivery));
            // Its arrays keep the slot until the release, and the memory for good.
            const nb::object tensor = slot_as_tensor(
                ring, held.get()->data(), info.bytes, true,
                std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
                    ring.object.payload(), held.get()));
            return nb::make_tuple(std::move(held), tensor, info_tuple(info));
          },
          nb::arg().none(), nb::arg(), nb::arg().none())
      .def(
          "read",
          [](const Self& self, std::uintptr_t address, std::size_t capacity, Seconds timeout) {
            return info_tuple(
                self.use(timeout, [&](ChannelReader& reader, const Deadline& deadline) {
                  return reader.read(reinterpret_cast<void*>(address), capacity, deadline);
                }));
          },
          nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace

void bind_channels(nb::module_& module) {
  bind_writer(module);
  bind_reader(module);
  module.def("finish_stream", finish_stream).def("finish_device", finish_device);
}

}  // namespace vramp::python
