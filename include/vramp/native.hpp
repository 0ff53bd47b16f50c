#pragma once

#include <string>
#include <string_view>

// For code that uses CUDA directly beside vramp.

namespace vramp {

/// The operand of the `.version` directive: "9.0". Throws Error (invalid_argument) if there is
/// none.
std::string ptx_version(std::string_view ptx);

/// The first CUDA that loads PTX of that version, as the driver counts: 13000 is 13.0.
/// Throws Error (invalid_argument) for a version that this release does not know.
int min_cuda_version(std::string_view ptx_version);

/// The CUstream or CUevent of a Stream, StreamView or Event, which keeps owning it.
template <class Wrapper>
auto native_handle(const Wrapper& wrapper) noexcept -> decltype(wrapper.native_handle()) {
  return wrapper.native_handle();
}

/// The CUdeviceptr of a Region or Tensor.
template <class Wrapper>
  requires requires(const Wrapper& wrapper) { wrapper.device(); }
auto native_handle(const Wrapper& wrapper) noexcept
    -> decltype(static_cast<void*>(wrapper.data())) {
  return wrapper.data();
}

/// The CUdevice of a Device.
template <class Wrapper>
auto native_handle(const Wrapper& wrapper) noexcept -> decltype(wrapper.ordinal()) {
  return wrapper.ordinal();
}

}  // namespace vramp
