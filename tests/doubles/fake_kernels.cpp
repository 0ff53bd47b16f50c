// Modules and launches. The fake runs no code of a module's: it knows a few kernels by name.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <thread>

#include "device/cuda/pause_mailbox.hpp"
#include "device/host/packing_twin.hpp"
#include "device/relay.hpp"
#include "doubles/fake_state.hpp"

struct CUfunc_st {
  std::function<std::function<void()>(unsigned blocks, void** parameters)> prepare;
};

namespace fake_cuda {
namespace {

template <class T>
T parameter(void** parameters, int position) {
  return *static_cast<T*>(parameters[position]);
}

bool is_hole(CUdeviceptr address, std::size_t bytes) {
  const auto& [start, mapping] = *mapping_around(address);
  const off_t data = lseek(mapping.memory->fd, static_cast<off_t>(address - start), SEEK_DATA);
  return data < 0 || static_cast<std::size_t>(data) >= address - start + bytes;
}

std::function<void()> fingerprint(unsigned blocks, void** parameters) {
  const auto* const chunks = parameter<const CUdeviceptr*>(parameters, 0);
  const std::size_t bytes = std::size_t{16} * parameter<unsigned>(parameters, 1);
  auto* const results = parameter<std::uint64_t*>(parameters, 3);
  return [=] {
    for (std::size_t block = 0; block < blocks; ++block) {
      visit_device_range(
          chunks[block], bytes, CU_MEM_ACCESS_FLAGS_PROT_READ,
          [&](const char* view, std::size_t /*done*/, std::size_t count) {
            const bool zero = is_hole(chunks[block], count) ||
                              (*view == 0 && std::memcmp(view, view + 1, count - 1) == 0);
            results[3 * block] = zero ? 0 : std::hash<std::string_view>()({view, count});
            results[(3 * block) + 1] = 0;
            results[(3 * block) + 2] = zero ? 0 : 1;
          });
    }
  };
}

/// A chunk lies within one mapping.
std::span<std::uint16_t> values_at(CUdeviceptr chunk, unsigned tiles, CUmemAccess_flags access) {
  std::span<std::uint16_t> values;
  visit_device_range(chunk, std::size_t{tiles} * vramp::detail::kTileBytes, access,
                     [&](char* view, std::size_t done, std::size_t count) {
                       require(done == 0, "a chunk is in one piece of memory");
                       values = {reinterpret_cast<std::uint16_t*>(view), count / 2};
                     });
  return values;
}

std::function<void()> measure(unsigned blocks, void** parameters) {
  return [blocks, chunks = parameter<const CUdeviceptr*>(parameters, 0),
          tiles = parameter<unsigned>(parameters, 1),
          results = parameter<vramp::detail::Packing*>(parameters, 2)] {
    for (unsigned i = 0; i < blocks; ++i) {
      results[i] =
          vramp::detail::twin::measure(values_at(chunks[i], tiles, CU_MEM_ACCESS_FLAGS_PROT_READ));
    }
  };
}

std::function<void()> pack(unsigned blocks, void** parameters) {
  return [blocks, list = parameter<vramp::detail::PackingJobs>(parameters, 0)] {
    for (const auto& [chunk, packed, packing] : std::span(list.jobs).first(blocks / list.tiles)) {
      auto* const target = reinterpret_cast<std::uint8_t*>(packed);
      require(packed % 16 == 0 && is_pinned(target) &&
                  is_pinned(target + (std::size_t{list.tiles} * packing.tile_bytes()) - 1),
              "a chunk is packed into aligned, pinned memory");
      vramp::detail::twin::pack(values_at(chunk, list.tiles, CU_MEM_ACCESS_FLAGS_PROT_READ),
                                packing, target);
    }
  };
}

std::function<void()> unpack(unsigned blocks, void** parameters) {
  return [blocks, list = parameter<vramp::detail::PackingJobs>(parameters, 0)] {
    for (const auto& [chunk, packed, packing] : std::span(list.jobs).first(blocks)) {
      const auto values = values_at(chunk, list.tiles, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
      require(
          packed - chunk == values.size_bytes() - (std::size_t{list.tiles} * packing.tile_bytes()),
          "the fake unpacks only in place");
      vramp::detail::twin::unpack(reinterpret_cast<std::uint8_t*>(values.data()) + (packed - chunk),
                                  packing, values);
    }
  };
}

/// As in tests/suspend/program/kernels.hpp.
std::function<void()> churn(unsigned blocks, void** parameters) {
  return [blocks, words = parameter<CUdeviceptr>(parameters, 0),
          round = parameter<std::uint64_t>(parameters, 1)] {
    visit_device_range(words, std::size_t{8} * blocks, CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                       [&](char* view, std::size_t /*done*/, std::size_t count) {
                         auto* word = reinterpret_cast<std::uint64_t*>(view);
                         for (std::size_t i = 0; i < count / 8; ++i)
                           word[i] = (word[i] * 6364136223846793005U) + round;
                       });
  };
}

/// It runs under the fake's lock, so any call that the host needed meanwhile would hang.
std::function<void()> pause_stream(unsigned /*blocks*/, void** parameters) {
  return [&mailbox = *parameter<vramp::detail::PauseMailbox*>(parameters, 0)] {
    std::atomic_ref(mailbox.arrived) = 1;
    for (std::uint32_t copied = 0, posted = 0;
         (posted = std::atomic_ref(mailbox.posted)) != vramp::detail::PauseMailbox::kLeave;) {
      if (posted == copied) {
        std::this_thread::sleep_for(std::chrono::microseconds(20));
        continue;
      }
      require(mailbox.target % 16 == mailbox.source % 16, "a pause's copy is aligned alike");
      const bool uploads =
          mailbox.target > mailbox.source;  // The fake's addresses are the highest.
      auto* const host = reinterpret_cast<char*>(uploads ? mailbox.source : mailbox.target);
      visit_device_range(
          uploads ? mailbox.target : mailbox.source, mailbox.bytes,
          uploads ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ,
          [&](char* view, std::size_t done, std::size_t count) {
            std::memcpy(uploads ? view : host + done, uploads ? host + done : view, count);
          });
      std::atomic_ref(mailbox.copied) = copied = posted;
    }
    std::atomic_ref(mailbox.left) = 1;
  };
}

std::function<void()> relay(unsigned /*blocks*/, void** parameters) {
  return [target = parameter<CUdeviceptr>(parameters, 0),
          source = parameter<CUdeviceptr>(parameters, 1),
          step = 8 * parameter<std::size_t>(parameters, 2)] {
    for (std::size_t at = 0; at < vramp::detail::kRelayWords * step; at += step) {
      std::uint64_t word = 0;
      visit_device_range(source + at, 8, CU_MEM_ACCESS_FLAGS_PROT_READ,
                         [&](const char* view, auto...) { std::memcpy(&word, view, 8); });
      word = vramp::detail::relayed(word);
      visit_device_range(target + at, 8, CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                         [&](char* view, auto...) { std::memcpy(view, &word, 8); });
    }
  };
}

std::function<void()> spin(unsigned /*blocks*/, void** parameters) {
  state().busy_until = std::chrono::steady_clock::now() +
                       std::chrono::nanoseconds(parameter<std::int64_t>(parameters, 0));
  return [] {};
}

std::function<void()> meet(unsigned /*blocks*/, void** parameters) {
  launch_collective({parameter<CUdeviceptr>(parameters, 0), parameter<CUdeviceptr>(parameters, 1),
                     parameter<std::uint64_t>(parameters, 2)});
  return [] {};
}

}  // namespace
}  // namespace fake_cuda

using namespace fake_cuda;

// A driver before CUDA 13 takes neither that compiler's machine code nor its PTX, of version 9.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call(Needs::context, [&] {
    if (std::getenv("FAKE_CUDA_NO_KERNELS") != nullptr) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    int version = 0;
    cuDriverGetVersion(&version);
    const std::string_view source = static_cast<const char*>(image);
    if (version < 13000 && source.find(".version ") == std::string_view::npos)
      return CUDA_ERROR_INVALID_IMAGE;
    if (version < 13000 && source.find(".version 9") != std::string_view::npos)
      return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    static std::uintptr_t last = 0;
    *module = reinterpret_cast<CUmodule>(++last);
    state().modules[*module] = current_gpu();
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return call(Needs::context_and_never_fails, [&] {
    require(state().modules.erase(module) == 1, "only a loaded module is unloaded");
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call(Needs::context, [&] {
    require(state().modules.contains(module), "the module is loaded");
    static auto* const known =
        new std::map<std::string, CUfunc_st>{{"vramp_fingerprint", {fingerprint}},
                                             {"vramp_measure", {measure}},
                                             {"vramp_pack", {pack}},
                                             {"vramp_unpack", {unpack}},
                                             {"vramp_pause", {pause_stream}},
                                             {"vramp_relay", {relay}},
                                             {"churn", {churn}},
                                             {"meet", {meet}},
                                             {"spin", {spin}}};
    *function = &known->at(name);
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned /*rows*/,
                        unsigned /*layers*/, unsigned /*threads*/, unsigned /*thread_rows*/,
                        unsigned /*thread_layers*/, unsigned /*shared_bytes*/, CUstream stream,
                        void** parameters, void** extra) {
  return call(Needs::context, [&] {
    require(extra == nullptr, "a launch's last argument arrives");
    add_step(stream, function->prepare(blocks, parameters));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned /*flags*/) {
  return call(Needs::context, [&] {
    require(is_pinned(memory), "only pinned memory is mapped");
    *address = reinterpret_cast<CUdeviceptr>(memory);
    return CUDA_SUCCESS;
  });
}
