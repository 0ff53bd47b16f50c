#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <array>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "memory/allocator.hpp"
#include "python/memory.hpp"
#include "vramp/error.hpp"
#include "vramp/manager.hpp"

// PyTorch takes whole segments here and expects what cudaMalloc and cudaFree do, so no stream
// orders them. Its functions have no argument for a tag, so each tag gets a function of its own.

namespace nb = nanobind;

namespace vramp::python {
namespace {

constexpr std::size_t kMostTorchTags = 256;

// Each is set once, under the GIL, before its function is given out, and is never freed.
std::array<const std::string*, kMostTorchTags> torch_tags{};

Manager& manager_of_gpu(int ordinal) {
  return Manager::of(Device::open(detail::text("cuda:{}", ordinal)));
}

/// Null makes PyTorch empty its cache, try again, and then raise its own error.
[[gnu::noinline]] void* allocate_segment(std::size_t bytes, int ordinal, void* stream,
                                         const std::string& tag) noexcept {
  try {
    Manager& manager = manager_of_gpu(ordinal);
    // A capturing stream orders nothing either, and tells the manager not to wait for the device.
    const bool capturing =
        manager.allocator().device().backend().borrow_stream(stream)->capture().has_value();
    return manager.allocate(bytes, capturing ? StreamView::native(stream) : StreamView(),
                            {.tag = tag});
  } catch (const std::exception& error) {
    detail::log(error.what());
    return nullptr;
  }
}

void free_segment(void* address, std::size_t /*bytes*/, int ordinal, void* /*stream*/) noexcept {
  try {
    if (const auto code = manager_of_gpu(ordinal).deallocate(address, {}))
      detail::log(code.message());
  } catch (const std::exception& error) {
    detail::log(error.what());
  }
}

template <std::size_t kIndex>
void* allocate_under_tag(std::size_t bytes, int ordinal, void* stream) noexcept {
  return allocate_segment(bytes, ordinal, stream, *torch_tags[kIndex]);
}

template <std::size_t... kIndexes>
constexpr auto allocation_functions(std::index_sequence<kIndexes...> /*all*/) {
  return std::array{&allocate_under_tag<kIndexes>...};
}

std::pair<std::uintptr_t, std::uintptr_t> torch_functions(const std::string& tag) {
  static constexpr auto kFunctions =
      allocation_functions(std::make_index_sequence<kMostTorchTags>());
  for (std::size_t index = 0; index < kMostTorchTags; ++index) {
    if (torch_tags[index] == nullptr) torch_tags[index] = new std::string(tag);
    if (*torch_tags[index] == tag)
      return {reinterpret_cast<std::uintptr_t>(kFunctions[index]),
              reinterpret_cast<std::uintptr_t>(&free_segment)};
  }
  throw Error(Errc::invalid_argument, tag,
              detail::text("PyTorch can use at most {} tags in a process", kMostTorchTags),
              "Use an earlier tag again.");
}

}  // namespace

void bind_torch_allocator(nb::module_& module) { module.def("torch_functions", torch_functions); }

}  // namespace vramp::python
