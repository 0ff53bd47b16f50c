#include "device/locate.hpp"

#include <link.h>

#include <array>
#include <cstring>

#include "device/cuda/program_blocks.hpp"
#include "device/discovery.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

/// Null while the driver is not loaded. That is looked at again only after the loader has added a
/// library.
decltype(&cuPointerGetAttributes) attributes_function() {
  static std::atomic<void*> known{nullptr};
  static std::atomic<unsigned long long> seen_additions{0};
  if (known == nullptr) {
    struct Search {
      unsigned long long additions = 0;
      bool found = false;
    } search;
    dl_iterate_phdr(
        [](dl_phdr_info* library, std::size_t /*size*/, void* data) {
          auto& state = *static_cast<Search*>(data);
          state.additions = library->dlpi_adds;
          state.found = std::strstr(library->dlpi_name, "/libcuda.so") != nullptr;
          return state.found || state.additions == seen_additions ? 1 : 0;
        },
        &search);
    if (search.found) {
      known = own_lookup("cuPointerGetAttributes");
    } else {
      seen_additions = search.additions;
    }
  }
  return reinterpret_cast<decltype(&cuPointerGetAttributes)>(known.load());
}

}  // namespace

Whereabouts locate(const void* address) {
  const auto get_attributes = attributes_function();
  if (get_attributes == nullptr) return {};
  unsigned type = 0;
  int ordinal = 0;
  std::byte* start = nullptr;
  std::size_t bytes = 0;
  std::array wanted{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, wanted.size()> values{&type, &ordinal, static_cast<void*>(&start), &bytes};
  const GatePass pass;
  if (!pass.granted()) throw Error(Errc::refused, "cuda", "the process is suspended, and exiting");
  if (get_attributes(wanted.size(), wanted.data(), values.data(), device_pointer(address)) !=
          CUDA_SUCCESS ||
      type != CU_MEMORYTYPE_DEVICE)
    return {};
  if (const auto block = program_block_around(device_pointer(address)))
    return {block->gpu, block->bytes};
  return {survey_gpus().gpus.at(static_cast<std::size_t>(ordinal)), {start, bytes}};
}

}  // namespace vramp::detail
