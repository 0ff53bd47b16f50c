// Opening and closing, properties and parameters. docs/cufile.md says which have an effect.

#include <algorithm>
#include <array>
#include <cstring>

#include "base/mutex.hpp"
#include "compat/cufile/cufile_boundary.hpp"
#include "compat/cufile/cufile_statistics.hpp"
#include "device/discovery.hpp"

namespace vramp::compat {
namespace {

constexpr int kCufileVersion = 1150;         // Its statistics have that release's layout.
constexpr std::uint32_t kStorageKinds = 15;  // CU_FILE_MAX_TARGET_TYPES.
constexpr unsigned kPcieDmaFlag = 1;         // CU_FILE_P2P_FLAG_PCI_P2PDMA.

struct SizeParameter {
  std::size_t value;
  std::size_t least;
  std::size_t most;
};

/// Sizes in KiB, and how many buffers there are of each.
struct Slabs {
  std::vector<std::size_t> sizes;
  std::vector<std::size_t> counts;

  void set(const size_t* new_sizes, const size_t* new_counts, int length) {
    if (length <= 0 || new_sizes == nullptr || new_counts == nullptr)
      refuse(OpError::invalid_value);
    sizes.assign(new_sizes, new_sizes + length);
    counts.assign(new_counts, new_counts + length);
  }

  void get(size_t* found_sizes, size_t* found_counts, int length) const {
    if (length <= 0 || length != std::ssize(sizes)) refuse(OpError::invalid_value);
    std::ranges::copy(sizes, &required(found_sizes));
    std::ranges::copy(counts, &required(found_counts));
  }
};

/// In the order of their enums, with cuFile's defaults and limits.
struct Settings {
  std::array<SizeParameter, 12> sizes{{{0, 0, 3},
                                       {128, 1, 256},
                                       {4, 0, 32},
                                       {8192, 4, UINT32_MAX},
                                       {4, 0, 8},
                                       {16384, 64, 16384},
                                       {131072, 0, 268435456},
                                       {1024, 64, 16384},
                                       {33554432, 64, 268435456},
                                       {128, 1, 256},
                                       {4, 4, SIZE_MAX / 4096 * 4},
                                       {5, 1, 1000}}};
  std::array<bool, 14> flags{false, true, false, false, true, false, true};
  std::array<std::string, 4> strings{"ERROR", "", "", "DC_V1"};
  Slabs host_slabs{{4, 1024, 16384}, {128, 64, 64}};
  Slabs gpu_slabs;
};

struct DriverState {
  detail::Guarded<Settings> settings;
  std::atomic<long> users{0};  // It changes only under the settings' mutex.
};

std::atomic<long>& driver_users() { return detail::process_local<DriverState>().users; }

template <class Use>
CUfileError_t with_settings(Use use) {
  return guarded([&] { detail::process_local<DriverState>().settings.with(use); });
}

/// Parameters are set before the driver opens.
template <class Use>
CUfileError_t while_closed(Use use) {
  return with_settings([&](Settings& settings) {
    if (driver_users() > 0) refuse(OpError::driver_already_open);
    use(settings);
  });
}

/// It is taken by reference, since C may pass a number that the enum does not have.
template <class All, class Name>
auto& parameter_of(All& all, const Name& name) {
  const auto index = std::bit_cast<std::uint32_t>(name);
  if (index >= all.size()) refuse(OpError::invalid_value);
  return all[index];
}

void set_within_limits(SizeParameter& parameter, std::size_t value, OpError outside) {
  if (value < parameter.least || value > parameter.most) refuse(outside);
  parameter.value = value;
}

CUfileError_t set_kibibytes(CUFileSizeTConfigParameter_t name, std::size_t value) {
  return with_settings([&](Settings& settings) {
    if (value % 4 != 0) refuse(OpError::driver_unsupported_limit);
    set_within_limits(settings.sizes[name], value, OpError::driver_unsupported_limit);
  });
}

void add_user(const Settings& settings) {
  // Whoever forbids it wants DMA, which this library does not do.
  if (!settings.flags[CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE])
    refuse(OpError::driver_not_initialized);
  ++driver_users();
}

CUfileDrvProps_t properties_of(const Settings& settings) {
  const auto narrow = [&](CUFileSizeTConfigParameter_t name) {
    return static_cast<unsigned>(std::min<std::size_t>(settings.sizes[name].value, UINT32_MAX));
  };
  CUfileDrvProps_t properties{};  // No kernel module, and no file system with DMA.
  properties.nvfs.poll_thresh_size = settings.sizes[CUFILE_PARAM_POLLTHRESHOLD_SIZE_KB].value;
  properties.nvfs.max_direct_io_size =
      settings.sizes[CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB].value;
  properties.nvfs.dcontrolflags = 1U << CU_FILE_ALLOW_COMPAT_MODE;
  if (settings.flags[CUFILE_PARAM_PROPERTIES_USE_POLL_MODE])
    properties.nvfs.dcontrolflags |= 1U << CU_FILE_USE_POLL_MODE;
  properties.fflags = (1U << CU_FILE_BATCH_IO_SUPPORTED) | (1U << CU_FILE_STREAMS_SUPPORTED) |
                      (1U << CU_FILE_PARALLEL_IO_SUPPORTED);
  properties.max_device_cache_size = narrow(CUFILE_PARAM_PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB);
  properties.per_buffer_cache_size = narrow(CUFILE_PARAM_PROPERTIES_PER_BUFFER_CACHE_SIZE_KB);
  properties.max_device_pinned_mem_size =
      narrow(CUFILE_PARAM_PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB);
  properties.max_batch_io_size = narrow(CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE);
  properties.max_batch_io_timeout_msecs = narrow(CUFILE_PARAM_PROPERTIES_BATCH_IO_TIMEOUT_MS);
  return properties;
}

}  // namespace

bool driver_is_open() { return driver_users() > 0; }

void open_driver_if_closed() {
  detail::process_local<DriverState>().settings.with([](const Settings& settings) {
    if (driver_users() == 0) add_user(settings);
  });
}

}  // namespace vramp::compat

using namespace vramp;
using namespace vramp::compat;

/// See kDropInSymbol.
extern "C" void vramp_cufile_drop_in() {}

CUfileError_t cuFileDriverOpen() { return with_settings(add_user); }

CUfileError_t cuFileDriverClose_v2() {
  return with_settings([](Settings& /*settings*/) {
    if (driver_users() == 0) refuse(OpError::driver_not_initialized);
    --driver_users();
  });
}

#undef cuFileDriverClose
CUfileError_t cuFileDriverClose() { return cuFileDriverClose_v2(); }

long cuFileUseCount() { return driver_users(); }

CUfileError_t cuFileGetVersion(int* version) {
  return guarded([&] { required(version) = kCufileVersion; });
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t* props) {
  return with_settings(
      [&](const Settings& settings) { required(props) = properties_of(settings); });
}

CUfileError_t cuFileDriverSetPollMode(bool poll, size_t poll_threshold_size) {
  const CUfileError_t outcome =
      set_kibibytes(CUFILE_PARAM_POLLTHRESHOLD_SIZE_KB, poll_threshold_size);
  if (outcome.err != CU_FILE_SUCCESS) return outcome;
  return with_settings(
      [&](Settings& settings) { settings.flags[CUFILE_PARAM_PROPERTIES_USE_POLL_MODE] = poll; });
}

CUfileError_t cuFileDriverSetMaxDirectIOSize(size_t max_direct_io_size) {
  return set_kibibytes(CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB, max_direct_io_size);
}

CUfileError_t cuFileDriverSetMaxCacheSize(size_t max_cache_size) {
  return set_kibibytes(CUFILE_PARAM_PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB, max_cache_size);
}

CUfileError_t cuFileDriverSetMaxPinnedMemSize(size_t max_pinned_size) {
  // All ones means no limit.
  return set_kibibytes(CUFILE_PARAM_PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB,
                       max_pinned_size == SIZE_MAX ? 268435456 : max_pinned_size);
}

CUfileError_t cuFileGetParameterSizeT(CUFileSizeTConfigParameter_t param, size_t* value) {
  return with_settings([&](Settings& settings) {
    settings.sizes[CUFILE_PARAM_PROFILE_STATS].value = static_cast<std::size_t>(statistics_level());
    required(value) = parameter_of(settings.sizes, param).value;
  });
}

CUfileError_t cuFileGetParameterMinMaxValue(CUFileSizeTConfigParameter_t param, size_t* min_value,
                                            size_t* max_value) {
  return with_settings([&](Settings& settings) {
    if (std::bit_cast<SizeTConfigParameter>(param) == SizeTConfigParameter::profile_stats)
      refuse(OpError::invalid_value);
    required(min_value) = parameter_of(settings.sizes, param).least;
    required(max_value) = parameter_of(settings.sizes, param).most;
  });
}

CUfileError_t cuFileGetParameterBool(CUFileBoolConfigParameter_t param, bool* value) {
  return with_settings(
      [&](Settings& settings) { required(value) = parameter_of(settings.flags, param); });
}

CUfileError_t cuFileGetParameterString(CUFileStringConfigParameter_t param, char* desc_str,
                                       int len) {
  return with_settings([&](Settings& settings) {
    const std::string& value = parameter_of(settings.strings, param);
    if (len <= std::ssize(value)) refuse(OpError::invalid_value);
    std::memcpy(&required(desc_str), value.c_str(), value.size() + 1);
  });
}

CUfileError_t cuFileSetParameterSizeT(CUFileSizeTConfigParameter_t param, size_t value) {
  return while_closed([&](Settings& settings) {
    set_within_limits(parameter_of(settings.sizes, param), value, OpError::invalid_value);
    if (param == CUFILE_PARAM_PROFILE_STATS) set_statistics_level(static_cast<int>(value));
  });
}

CUfileError_t cuFileSetParameterBool(CUFileBoolConfigParameter_t param, bool value) {
  return while_closed([&](Settings& settings) {
    parameter_of(settings.flags, param) = value;
    settings.flags[CUFILE_PARAM_USE_PCIP2PDMA] = false;  // Reading it back must not claim DMA.
  });
}

CUfileError_t cuFileSetParameterString(CUFileStringConfigParameter_t param, const char* desc_str) {
  return while_closed(
      [&](Settings& settings) { parameter_of(settings.strings, param) = &required(desc_str); });
}

CUfileError_t cuFileSetParameterPosixPoolSlabArray(const size_t* size_values,
                                                   const size_t* count_values, int len) {
  return while_closed(
      [&](Settings& settings) { settings.host_slabs.set(size_values, count_values, len); });
}

CUfileError_t cuFileGetParameterPosixPoolSlabArray(size_t* size_values, size_t* count_values,
                                                   int len) {
  return with_settings(
      [&](const Settings& settings) { settings.host_slabs.get(size_values, count_values, len); });
}

// None of any GPU's BAR is there for this library to use.
CUfileError_t cuFileGetBARSizeInKB(int gpuIndex,
                                   size_t* barSize) {  // NOLINT(readability-identifier-naming)
  return guarded([&] {
    if (gpuIndex < 0 || gpuIndex >= std::ssize(detail::survey_gpus().gpus))
      refuse(OpError::invalid_value);
    required(barSize) = 0;
  });
}

// These came after the oldest cufile.h that this builds with, so only their symbols have its names.
extern "C" {
CUfileError_t set_gpu_slabs(const size_t* sizes, const size_t* counts,
                            int length) asm("cuFileSetParameterGpuBounceBufferSlabArray");
CUfileError_t get_gpu_slabs(size_t* sizes, size_t* counts,
                            int length) asm("cuFileGetParameterGpuBounceBufferSlabArray");
CUfileError_t set_dma_flags(std::uint32_t storage, unsigned flags) asm("cuFileDriverSetP2PFlags");
CUfileError_t get_dma_flags(std::uint32_t storage, unsigned* flags) asm("cuFileDriverGetP2PFlags");
CUfileError_t export_topology(const char* path) asm("cuFileExportPCIeTopology");
}

CUfileError_t set_gpu_slabs(const size_t* sizes, const size_t* counts, int length) {
  return while_closed([&](Settings& settings) {
    Slabs slabs;
    slabs.set(sizes, counts, length);
    if (!std::ranges::is_sorted(slabs.sizes) ||
        std::ranges::any_of(slabs.sizes, [](std::size_t size) { return size % 4 != 0; }))
      refuse(OpError::invalid_value);
    settings.gpu_slabs = std::move(slabs);
  });
}

CUfileError_t get_gpu_slabs(size_t* sizes, size_t* counts, int length) {
  return with_settings(
      [&](const Settings& settings) { settings.gpu_slabs.get(sizes, counts, length); });
}

// As with USE_PCIP2PDMA, the wish is accepted, and reading it back must not claim DMA.
CUfileError_t set_dma_flags(std::uint32_t storage, unsigned flags) {
  return guarded([&] {
    if (storage >= kStorageKinds || (flags & ~kPcieDmaFlag) != 0) refuse(OpError::invalid_value);
  });
}

CUfileError_t get_dma_flags(std::uint32_t storage, unsigned* flags) {
  return guarded([&] {
    if (storage >= kStorageKinds) refuse(OpError::invalid_value);
    required(flags) = 0;
  });
}

// This library detects no topology, for which cufile.h prescribes that error.
CUfileError_t export_topology(const char* path) {
  return guarded(
      [&] { refuse(path == nullptr ? OpError::invalid_value : OpError::internal_error); });
}
