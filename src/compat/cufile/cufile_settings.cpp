// Opening and closing, properties and parameters. docs/cufile.md says which have an effect.

#include <algorithm>
#include <array>
#include <cstring>

#include "compat/cufile/cufile_boundary.hpp"
#include "compat/cufile/cufile_statistics.hpp"
#include "device/discovery.hpp"

namespace vramp::compat {
namespace {

constexpr int kCufileVersion = 1150;  // That of CUDA 13.0.

struct SizeParameter {
  std::size_t value;
  std::size_t least;
  std::size_t most;
};

/// In the order of their enums, with cuFile's defaults and limits.
struct Settings {
  std::mutex mutex;
  std::atomic<long> users{0};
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
  std::array<bool, 12> flags{false, true, false, false, true, false, true};
  std::array<std::string, 3> strings{"ERROR", "", ""};
  std::vector<std::size_t> slab_sizes{4, 1024, 16384};
  std::vector<std::size_t> slab_counts{128, 64, 64};
};

template <class Use>
CUfileError_t with_settings(Use use) {
  return guarded([&] {
    auto& settings = detail::process_local<Settings>();
    const std::scoped_lock lock(settings.mutex);
    use(settings);
  });
}

/// Parameters are set before the driver opens.
template <class Use>
CUfileError_t while_closed(Use use) {
  return with_settings([&](Settings& settings) {
    if (settings.users > 0) refuse(OpError::driver_already_open);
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

void add_user(Settings& settings) {
  // Whoever forbids it wants DMA, which this library does not do.
  if (!settings.flags[CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE])
    refuse(OpError::driver_not_initialized);
  ++settings.users;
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

bool driver_is_open() { return detail::process_local<Settings>().users > 0; }

void open_driver_if_closed() {
  auto& settings = detail::process_local<Settings>();
  const std::scoped_lock lock(settings.mutex);
  if (settings.users == 0) add_user(settings);
}

}  // namespace vramp::compat

using namespace vramp;
using namespace vramp::compat;

/// See kDropInSymbol.
extern "C" void vramp_cufile_drop_in() {}

CUfileError_t cuFileDriverOpen() { return with_settings(add_user); }

CUfileError_t cuFileDriverClose_v2() {
  return with_settings([](Settings& settings) {
    if (settings.users == 0) refuse(OpError::driver_not_initialized);
    --settings.users;
  });
}

#undef cuFileDriverClose
CUfileError_t cuFileDriverClose() { return cuFileDriverClose_v2(); }

long cuFileUseCount() { return detail::process_local<Settings>().users; }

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
  return while_closed([&](Settings& settings) {
    if (len <= 0 || size_values == nullptr || count_values == nullptr)
      refuse(OpError::invalid_value);
    settings.slab_sizes.assign(size_values, size_values + len);
    settings.slab_counts.assign(count_values, count_values + len);
  });
}

CUfileError_t cuFileGetParameterPosixPoolSlabArray(size_t* size_values, size_t* count_values,
                                                   int len) {
  return with_settings([&](const Settings& settings) {
    if (len != std::ssize(settings.slab_sizes)) refuse(OpError::invalid_value);
    std::ranges::copy(settings.slab_sizes, &required(size_values));
    std::ranges::copy(settings.slab_counts, &required(count_values));
  });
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
