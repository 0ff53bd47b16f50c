#include "python/tensor.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "base/text.hpp"
#include "format/safetensors.hpp"
#include "memory/allocator.hpp"
#include "model/tensor_memory.hpp"
#include "protocol/traits.hpp"
#include "python/gil.hpp"
#include "vramp/manager.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

/// Tensors that share memory. Freeing it waits for the device, which other Python threads should
/// not.
struct Tensors {
  Tensors() = default;
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;
  ~Tensors() {
    std::optional<GilReleased> released;
    if (Py_IsInitialized() != 0) released.emplace();
    all.clear();
  }

  std::vector<Tensor> all;
};

class ViewedMemory final : public detail::TensorMemory {
 public:
  ViewedMemory(const SharedArray& array, std::shared_ptr<void> owner)
      : owner_(std::move(owner)), read_only_(array.read_only) {
    const auto& [dtype, shape] = array.type;
    table = std::make_shared<detail::TensorTable>(
        array.device, static_cast<std::byte*>(array.data),
        detail::Manifest{{array.name, dtype, shape, detail::bytes_of_array(array.type), 0}});
    end = 1;
  }

  [[nodiscard]] bool read_only() const noexcept override { return read_only_; }

 private:
  std::shared_ptr<void> owner_;
  bool read_only_;
};

struct PyTensor {
  std::shared_ptr<const Tensor> tensor;
  bool as_bytes = false;

  /// For a channel's slot, whose bytes may still be on their way. It is called before each use with
  /// the consumer's CUDA stream, or with None if the host is the consumer.
  nb::object before_use{};

  void prepare_for(nb::handle stream) const {
    if (before_use.is_valid()) before_use(stream);
  }

  [[nodiscard]] DType dtype() const { return as_bytes ? DType::u8 : tensor->dtype(); }

  [[nodiscard]] std::vector<std::int64_t> shape() const {
    if (as_bytes) return {static_cast<std::int64_t>(tensor->bytes())};
    return {tensor->shape().begin(), tensor->shape().end()};
  }

  [[nodiscard]] int dlpack_device_type() const {
    return tensor->device().kind() == DeviceKind::cuda ? nb::device::cuda::value
                                                       : nb::device::cpu::value;
  }
};

nb::dlpack::dtype_code dlpack_code(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  switch (dtype) {
    case DType::boolean:
      return Code::Bool;
    case DType::u8:
    case DType::u16:
    case DType::u32:
    case DType::u64:
      return Code::UInt;
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64:
      return Code::Int;
    case DType::f16:
    case DType::f32:
    case DType::f64:
      return Code::Float;
    case DType::bf16:
      return Code::Bfloat;
    case DType::c64:
      return Code::Complex;
    case DType::f8_e5m2:
      return Code::Float8_E5M2;
    case DType::f8_e4m3:
      return Code::Float8_E4M3FN;
    case DType::f8_e8m0:
      return Code::Float8_E8M0FNU;
    case DType::f8_e5m2fnuz:
      return Code::Float8_E5M2FNUZ;
    case DType::f8_e4m3fnuz:
      return Code::Float8_E4M3FNUZ;
    case DType::f6_e2m3:
      return Code::Float6_E2M3FN;
    case DType::f6_e3m2:
      return Code::Float6_E3M2FN;
    case DType::f4:
      return Code::Float4_E2M1FN;
  }
  throw nb::buffer_error("this type has no DLPack code");
}

/// A view that keeps `self` alive. `Traits` are nanobind's: which protocol, and whether read-only.
template <class... Traits>
nb::object export_view(nb::handle self) {
  const auto& view = nb::cast<const PyTensor&>(self);
  const auto extents = view.shape();
  const std::vector<std::size_t> shape(extents.begin(), extents.end());
  if (shape.size() > 64)
    throw nb::buffer_error("a tensor of over 64 dimensions cannot be exported");
  const nb::dlpack::dtype dtype{static_cast<std::uint8_t>(dlpack_code(view.dtype())),
                                static_cast<std::uint8_t>(bits_per_element(view.dtype())), 1};
  return nb::ndarray<Traits...>(view.tensor->data(), shape.size(), shape.data(), self, nullptr,
                                dtype, view.dlpack_device_type(), view.tensor->device().ordinal())
      .cast(nb::rv_policy::reference);
}

/// A writable copy in the memory of the device's manager. It is whole when this returns.
nb::object copy_of(const PyTensor& self) {
  self.prepare_for(nb::none());
  const Tensor& source = *self.tensor;
  Device& device = source.device();
  const std::shared_ptr<void> block = without_gil([&](const Deadline& /*deadline*/) {
    Manager& manager = Manager::of(device);
    const std::shared_ptr<void> copy(
        manager.allocate(std::max<std::size_t>(source.bytes(), 1), {}),
        [&manager](void* address) { std::ignore = manager.deallocate(address, {}); });
    const detail::Allocator::KeptAwake awake(manager.allocator(), source.memory().table->tag);
    Stream stream(device);
    stream.copy(copy.get(), source.data(), source.bytes());
    stream.synchronize();
    return copy;
  });
  const ArrayType type{self.dtype(), self.shape()};
  return view_as_tensor({source.name(), device, block.get(), type, false}, block);
}

nb::object dlpack(nb::object self, const nb::kwargs& options) {
  const auto option = [&](const char* name) {
    return options.contains(name) ? nb::object(options[name]) : nb::none();
  };
  if (nb::bool_(option("copy"))) {
    self = copy_of(nb::cast<const PyTensor&>(self));
    options["copy"] = nb::none();
  }
  const auto& exported = nb::cast<const PyTensor&>(self);
  // By the protocol, None means CUDA's legacy default stream, and -1 that nothing is to be ordered.
  const nb::object stream = option("stream");
  if (exported.tensor->device().kind() == DeviceKind::host) {
    exported.prepare_for(nb::none());
  } else if (!stream.equal(nb::int_(-1))) {
    exported.prepare_for(stream.is_none() ? nb::int_(1) : stream);
  }
  const nb::object view = exported.tensor->read_only() ? export_view<nb::array_api, nb::ro>(self)
                                                       : export_view<nb::array_api>(self);
  return view.attr("__dlpack__")(**options);
}

nb::object to_numpy(nb::handle self, nb::handle dtype, nb::handle copy) {
  if (nb::cast<const PyTensor&>(self).tensor->device().kind() != DeviceKind::host) {
    throw nb::type_error(
        "NumPy cannot use GPU memory. Copy it with .tobytes(), or load with device='host'.");
  }
  const nb::object numpy = nb::module_::import_("numpy");
  const nb::object view = numpy.attr("from_dlpack")(self);
  if (copy.is_none()) return numpy.attr("asarray")(view, dtype);
  return numpy.attr("array")(view, dtype, nb::arg("copy") = copy);
}

nb::bytes to_bytes(const PyTensor& self) {
  self.prepare_for(nb::none());
  const std::size_t size = self.tensor->bytes();
  auto copy =
      nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  if (!copy.is_valid()) throw nb::python_error();
  const auto target = std::as_writable_bytes(std::span(PyBytes_AsString(copy.ptr()), size));
  without_gil([&](const Deadline& deadline) { self.tensor->copy_to_host(target, 0, deadline); });
  return copy;
}

nb::tuple shape_tuple(const PyTensor& self) {
  nb::list extents;
  for (const std::int64_t extent : self.shape()) extents.append(extent);
  return nb::tuple(extents);
}

std::string represent(const PyTensor& self) {
  return detail::text("<vramp.Tensor {} {} {} on {}{}>", detail::quote(self.tensor->name()),
                      to_string(self.dtype()), detail::shape_text(self.shape()),
                      self.tensor->device().name(), self.tensor->read_only() ? ", read-only" : "");
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<PyTensor>(
      module, "Tensor",
      "An array on a device. NumPy, PyTorch, CuPy and JAX take it without a copy, by "
      "their from_dlpack. It keeps its memory alive, and so do they.")
      .def_prop_ro(
          "dtype", [](const PyTensor& self) { return to_string(self.dtype()); },
          "As safetensors spells it: 'BF16'.")
      .def_prop_ro("shape", shape_tuple)
      .def_prop_ro("nbytes", [](const PyTensor& self) { return self.tensor->bytes(); })
      .def_prop_ro(
          "device", [](const PyTensor& self) { return self.tensor->device().name(); },
          "'host' or 'cuda:N'.")
      .def_prop_ro("read_only", [](const PyTensor& self) { return self.tensor->read_only(); })
      .def(
          "data_ptr",
          [](const PyTensor& self) {
            return reinterpret_cast<std::uintptr_t>(self.tensor->data());
          },
          "The address on the device, a multiple of 256 unless it was published.")
      .def(
          "raw", [](const PyTensor& self) { return PyTensor{self.tensor, true, self.before_use}; },
          "The same memory as a flat U8 tensor, for libraries that lack the type.")
      .def("tobytes", to_bytes, "A copy on the host.")
      .def("__dlpack__", dlpack)
      .def("__dlpack_device__",
           [](const PyTensor& self) {
             return nb::make_tuple(self.dlpack_device_type(), self.tensor->device().ordinal());
           })
      .def("__array__", to_numpy, nb::arg("dtype") = nb::none(), nb::arg("copy") = nb::none())
      .def("_capsule", export_view<>)
      .def("_numpy", export_view<nb::numpy>)
      .def("_copy", copy_of)
      .def("_prepare_for", &PyTensor::prepare_for, nb::arg().none())
      .def("_call_before_use",
           [](PyTensor& self, nb::object hook) { self.before_use = std::move(hook); })
      .def("__repr__", represent);
}

nb::object view_as_tensor(const SharedArray& array, std::shared_ptr<void> owner) {
  const auto run = std::make_shared<Tensors>();
  run->all = Bundle({std::make_shared<ViewedMemory>(array, std::move(owner))}).tensors();
  return nb::cast(PyTensor{{run, run->all.data()}});
}

nb::dict to_dict(Bundle bundle) {
  std::vector<Tensor> all = Bundle(std::move(bundle)).tensors();
  nb::dict by_name;
  for (auto next = all.begin(); next != all.end();) {
    const auto run = std::make_shared<Tensors>();
    for (const auto* memory = &next->memory(); next != all.end() && &next->memory() == memory;
         ++next)
      run->all.push_back(std::move(*next));
    for (const Tensor& tensor : run->all)
      by_name[nb::cast(tensor.name())] = PyTensor{{run, &tensor}};
  }
  return by_name;
}

}  // namespace vramp::python
