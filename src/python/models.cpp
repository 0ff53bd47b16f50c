#include "python/models.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "model/checkpoint_reader.hpp"
#include "python/tensor.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

using detail::CheckpointReader;

nb::dict load_privately(const nb::bytes& model, const std::string& device, const std::string& tag) {
  return to_dict(with_model(model, device, [&](const auto& path, Device& on, const auto& deadline) {
    return load_file(path, on, {.deadline = deadline, .tag = tag});
  }));
}

std::unique_ptr<CheckpointReader> open_reader(const nb::bytes& model, const std::string& device) {
  return with_model(model, device, [](const auto& path, Device& on, const auto& /*deadline*/) {
    return std::make_unique<CheckpointReader>(path, on);
  });
}

nb::list list_tensors(const CheckpointReader& reader) {
  nb::list tensors;
  for (const TensorInfo& tensor : reader.info().tensors)
    tensors.append(
        nb::make_tuple(tensor.name, to_string(tensor.dtype), tensor.shape, tensor.bytes));
  return tensors;
}

nb::list list_metadata(const CheckpointReader& reader) {
  nb::list by_file;
  for (const FileInfo& file : reader.info().files) by_file.append(file.metadata);
  return by_file;
}

nb::bytes sample_of(const CheckpointReader& reader) {
  const std::string bytes = without_gil([&](const Deadline&) { return reader.sample(); });
  return nb::bytes(bytes.data(), bytes.size());
}

nb::dict read_whole(const CheckpointReader& reader, std::size_t first, std::size_t end,
                    const std::string& tag) {
  return to_dict(without_gil([&](const Deadline& deadline) {
    return reader.read(first, end, {.deadline = deadline, .tag = tag});
  }));
}

nb::dict read_slice(const CheckpointReader& reader, std::size_t position,
                    const std::vector<std::array<std::uint64_t, 3>>& axes,
                    const std::vector<std::int64_t>& shape, const std::string& tag) {
  std::vector<detail::AxisRange> ranges;
  ranges.reserve(axes.size());
  for (const auto& [start, count, step] : axes) ranges.push_back({start, count, step});
  return to_dict(without_gil([&](const Deadline& deadline) {
    return reader.read_slice(position, ranges, shape, {.deadline = deadline, .tag = tag});
  }));
}

nb::tuple read_share(const CheckpointReader& reader, std::size_t index, std::size_t count,
                     const std::string& tag) {
  const CheckpointReader::Share share = without_gil([&](const Deadline& deadline) {
    return reader.read_share(index, count, {.deadline = deadline, .tag = tag});
  });
  const ArrayType flat{DType::u8, {static_cast<std::int64_t>(share.memory.size())}};
  return nb::make_tuple(to_dict(share.bundle),
                        view_as_tensor({"", reader.device(), share.memory.data(), flat, false},
                                       std::make_shared<Bundle>(share.bundle)),
                        share.bounds);
}

}  // namespace

void bind_models(nb::module_& module) {
  module.def("load_file", load_privately);
  nb::class_<CheckpointReader>(module, "CheckpointReader")
      .def_static("open", open_reader)
      .def("tensors", list_tensors)
      .def("metadata", list_metadata)
      .def("sample", sample_of)
      .def("read", read_whole)
      .def("read_slice", read_slice)
      .def("read_share", read_share);
}

}  // namespace vramp::python
