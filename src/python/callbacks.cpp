#include "python/callbacks.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "base/failure.hpp"
#include "device/stream_state.hpp"
#include "python/gil.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

class HeldObject {
 public:
  explicit HeldObject(nb::handle object) : object_(object.inc_ref()) {}
  HeldObject(const HeldObject&) = delete;
  HeldObject& operator=(const HeldObject&) = delete;
  ~HeldObject() {
    if (Py_IsInitialized() == 0) return;
    const GilHeld held;
    object_.dec_ref();
  }

  [[nodiscard]] nb::handle get() const { return object_; }

  /// Runs `use(object)` with the GIL. No Python exception leaves it.
  template <class Use>
  auto call(Use use) const {  // NOLINT(modernize-use-nodiscard): some return nothing.
    if (Py_IsInitialized() == 0) throw Error(Errc::refused, "python", "Python has shut down");
    const GilHeld held;
    try {
      return use(object_);
    } catch (nb::python_error& error) {
      const bool interrupted = error.matches(PyExc_KeyboardInterrupt);
      if (!interrupted) error.discard_as_unraisable(object_);
      if (interrupted) PyErr_SetInterrupt();
      throw Error(interrupted ? Errc::interrupted : Errc::refused, "python",
                  "the program's Python code raised an exception");
    }
  }

 private:
  nb::handle object_;
};

/// Python can be given only a native stream. On the host there is none, so the work is waited for.
nb::object stream_for_python(StreamView stream) {
  if (stream.empty()) return nb::none();
  if (stream.state() == nullptr || stream.state()->device.kind() != DeviceKind::host) {
    return nb::int_(reinterpret_cast<std::uintptr_t>(stream.native_handle()));
  }
  stream.state()->backend->synchronize();
  return nb::none();
}

class ResourceInPython final : public Resource {
 public:
  explicit ResourceInPython(nb::handle bridge) : bridge_(bridge) {}

  void* allocate(std::size_t bytes, StreamView stream) override {
    const auto address = bridge_.call([&](nb::handle bridge) {
      const nb::object answer = bridge.attr("allocate")(bytes, stream_for_python(stream));
      return answer.is_none() ? std::nullopt : std::optional(nb::cast<std::uintptr_t>(answer));
    });
    if (address) return reinterpret_cast<void*>(*address);
    throw OutOfMemory("", bytes, 0, Limit::device, "the program's resource is out of memory", {});
  }

  std::error_code deallocate(void* address, std::size_t bytes,
                             StreamView stream) noexcept override {
    const auto failure = detail::failure_of([&] {
      bridge_.call([&](nb::handle bridge) {
        bridge.attr("deallocate")(reinterpret_cast<std::uintptr_t>(address), bytes,
                                  stream_for_python(stream));
      });
    });
    return failure ? Errc::refused : std::error_code();
  }

  Handover hand_over() override {
    const auto answer = bridge_.call(
        [](nb::handle bridge) { return nb::cast<std::string>(bridge.attr("hand_over")()); });
    if (answer == "granted") return Handover::granted;
    return answer == "never" ? Handover::never : Handover::not_now;
  }

  [[nodiscard]] nb::handle bridge() const { return bridge_.get(); }

 private:
  HeldObject bridge_;
};

}  // namespace

std::shared_ptr<const FailureCallback> to_failure_callback(nb::handle function) {
  return std::make_shared<const FailureCallback>([held = std::make_shared<HeldObject>(function)](
                                                     const AllocationFailure& failure) {
    return held->call([&](nb::handle callable) {
      return nb::cast<bool>(callable(failure.device->name(), failure.bytes, failure.live,
                                     failure.reserved, to_string(failure.limit), failure.retries));
    });
  });
}

std::shared_ptr<Resource> to_resource(nb::handle bridge) {
  return std::make_shared<ResourceInPython>(bridge);
}

nb::object bridge_of(const Resource& resource) {
  const auto* in_python = dynamic_cast<const ResourceInPython*>(&resource);
  return in_python != nullptr ? nb::borrow(in_python->bridge()) : nb::none();
}

}  // namespace vramp::python
