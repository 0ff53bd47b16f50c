#include "python/files.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/text.hpp"
#include "io/batch_state.hpp"
#include "python/gil.hpp"
#include "python/memory.hpp"
#include "suspend/launch.hpp"
#include "vramp/batch.hpp"
#include "vramp/error.hpp"
#include "vramp/save.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

using Pending = std::shared_future<std::size_t>;
using PyEntry = std::tuple<int, File, std::uintptr_t, std::size_t, std::uint64_t, std::uint64_t>;

void* at_address(std::uintptr_t address) { return reinterpret_cast<void*>(address); }
std::string decoded(const nb::bytes& path) { return {path.c_str(), path.size()}; }

template <class Array>
nb::tuple extent_of(const Array& array) {
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(array.data()), array.nbytes());
}

void bind_file(nb::module_& module) {
  const nb::call_guard<GilReleased> released;
  nb::class_<Pending>(module, "Pending")
      .def(
          "wait",
          [](const Pending& self, double seconds) {
            return self.wait_for(std::chrono::duration<double>(seconds)) ==
                   std::future_status::ready;
          },
          released)
      .def("result", [](const Pending& self) { return self.get(); }, released);

  nb::class_<File>(module, "File")
      .def_static("open",
                  [](const nb::bytes& path, int mode, bool direct, int engine) {
                    const std::string name = decoded(path);
                    const GilReleased released_here;
                    return File::open(
                        name, {static_cast<OpenMode>(mode), direct, static_cast<Engine>(engine)});
                  })
      .def_static(
          "from_descriptor",
          [](int fd, int engine) { return File::from_descriptor(fd, static_cast<Engine>(engine)); },
          released)
      .def("size", &File::size)
      .def("sync", &File::sync, released)
      .def("engine", [](const File& self) { return static_cast<int>(self.engine()); })
      .def("transfer",
           [](const File& self, bool writes, std::uintptr_t address, std::size_t bytes,
              std::uint64_t offset) {
             return without_gil([&](const Deadline& deadline) {
               return writes ? self.write(at_address(address), bytes, offset, deadline)
                             : self.read(at_address(address), bytes, offset, deadline);
             });
           })
      .def(
          "start",
          [](const File& self, bool writes, std::uintptr_t address, std::size_t bytes,
             std::uint64_t offset, nb::handle stream) {
            const StreamView view = view_of(stream);
            void* const buffer = at_address(address);
            const GilReleased released_here;
            if (view.empty())
              return (writes ? self.write_async(buffer, bytes, offset)
                             : self.read_async(buffer, bytes, offset))
                  .share();
            return (writes ? self.write_async(view, buffer, bytes, offset)
                           : self.read_async(view, buffer, bytes, offset))
                .share();
          },
          nb::arg("writes"), nb::arg("address"), nb::arg("nbytes"), nb::arg("offset"),
          nb::arg("stream").none());
}

void bind_batch(nb::module_& module) {
  const nb::call_guard<GilReleased> released;
  nb::class_<Batch>(module, "Batch")
      .def(nb::init<std::size_t>())
      .def(
          "submit",
          [](Batch& self, const std::vector<PyEntry>& given) {
            std::vector<BatchEntry> entries;
            entries.reserve(given.size());
            for (const auto& [opcode, file, address, bytes, offset, cookie] : given)
              entries.push_back(
                  {static_cast<Opcode>(opcode), file, at_address(address), bytes, offset, cookie});
            self.submit(entries);
          },
          released)
      .def(
          "status",
          [](Batch& self, std::size_t least, std::size_t most,
             std::optional<std::int64_t> timeout) {
            std::optional<std::chrono::nanoseconds> limit;
            if (timeout) limit = std::chrono::nanoseconds(*timeout);
            std::vector<std::tuple<std::uint64_t, int, std::size_t, int>> events;
            for (const BatchEvent& event : without_gil([&](const Deadline& deadline) {
                   return self.status(least, most, limit, deadline);
                 }))
              events.emplace_back(event.cookie, static_cast<int>(event.status), event.bytes,
                                  event.error.value());
            return events;
          },
          nb::arg("least"), nb::arg("most"), nb::arg("timeout_ns").none())
      .def("cancel", [](Batch& self) { self.cancel(); })
      .def("close", [](Batch& self) { self.state().close(); }, released);
}

void save_views(const std::vector<PyView>& given, const nb::bytes& encoded_path,
                const std::map<std::string, std::string>& metadata, bool sync) {
  const std::vector<TensorView> tensors = to_tensor_views(given);
  const std::string path = decoded(encoded_path);
  without_gil(
      [&](const Deadline& deadline) { save_file(tensors, path, {metadata, sync, deadline}); });
}

}  // namespace

std::vector<TensorView> to_tensor_views(const std::vector<PyView>& given) {
  std::vector<TensorView> tensors;
  tensors.reserve(given.size());
  for (const auto& [name, type, shape, address] : given) {
    const auto dtype = parse_dtype(type);
    if (!dtype)
      throw Error(
          Errc::invalid_argument, name,
          detail::text("safetensors has no type for {}, which is {}", detail::quote(name), type));
    tensors.push_back({name, *dtype, shape, at_address(address)});
  }
  return tensors;
}

void bind_files(nb::module_& module) {
  const nb::call_guard<GilReleased> released;
  bind_file(module);
  bind_batch(module);
  module.def("save_file", save_views);
  module.def("writable_extent", extent_of<nb::ndarray<nb::c_contig>>, nb::arg().noconvert());
  module.def("readable_extent", extent_of<nb::ndarray<nb::c_contig, nb::ro>>,
             nb::arg().noconvert());
  module.def(
      "register_buffer",
      [](std::uintptr_t address, std::size_t bytes, int engine) {
        register_buffer(at_address(address), bytes, static_cast<Engine>(engine));
      },
      released);
  module.def(
      "deregister_buffer", [](std::uintptr_t address) { deregister_buffer(at_address(address)); },
      released);
  module.def("op_error_message", [](int value) { return op_error_category().message(value); });

  module.def("cufile_library", [] {
    const std::string path = detail::cufile_drop_in();
    return nb::bytes(path.data(), path.size());
  });
}

}  // namespace vramp::python
