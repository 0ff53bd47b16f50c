#pragma once

#include <string_view>
#include <system_error>

// cuFile's enumerations, with its names and numbers.

namespace vramp {

/// CUfileOpError. File I/O throws Error with one of these as its code, or with an errno.
enum class OpError {
  success = 0,
  driver_not_initialized = 5001,
  driver_invalid_props = 5002,
  driver_unsupported_limit = 5003,
  driver_version_mismatch = 5004,
  driver_version_read_error = 5005,
  driver_closing = 5006,
  platform_not_supported = 5007,
  io_not_supported = 5008,
  device_not_supported = 5009,
  nvfs_driver_error = 5010,
  cuda_driver_error = 5011,
  cuda_pointer_invalid = 5012,
  cuda_memory_type_invalid = 5013,
  cuda_pointer_range_error = 5014,
  cuda_context_mismatch = 5015,
  invalid_mapping_size = 5016,
  invalid_mapping_range = 5017,
  invalid_file_type = 5018,
  invalid_file_open_flag = 5019,
  dio_not_set = 5020,
  invalid_value = 5022,
  memory_already_registered = 5023,
  memory_not_registered = 5024,
  permission_denied = 5025,
  driver_already_open = 5026,
  handle_not_registered = 5027,
  handle_already_registered = 5028,
  device_not_found = 5029,
  internal_error = 5030,
  getnewfd_failed = 5031,
  nvfs_setup_error = 5033,
  io_disabled = 5034,
  batch_submit_failed = 5035,
  gpu_memory_pinning_failed = 5036,
  batch_full = 5037,
  async_not_supported = 5038,
  internal_batch_setup_error = 5039,
  internal_batch_submit_error = 5040,
  internal_batch_getstatus_error = 5041,
  internal_batch_cancel_error = 5042,
  nomem_error = 5043,
  io_error = 5044,
  internal_buf_register_error = 5045,
  hash_opr_error = 5046,
  invalid_context_error = 5047,
  nvfs_internal_driver_error = 5048,
  batch_nocompat_error = 5049,
  io_max_error = 5050,
};

/// As the enum spells it; "unknown" for any other number.
std::string_view to_string(OpError error) noexcept;

const std::error_category& op_error_category() noexcept;
std::error_code make_error_code(OpError error) noexcept;

enum class Opcode { read = 0, write = 1 };

/// Of an entry of a batch. vramp's events have only invalid, canceled, complete and failed.
enum class Status {
  waiting = 1,
  pending = 2,
  invalid = 4,
  canceled = 8,
  complete = 16,
  timeout = 32,
  failed = 64,
};

// The rest are for programs that call cuFile, or the drop-in for it. Flags are numbers of bits.

enum class BatchMode { batch = 1 };
enum class FileHandleType { opaque_fd = 1, opaque_win32 = 2, userspace_fs = 3 };
enum class DriverControlFlags { use_poll_mode, allow_compat_mode };

enum class DriverStatusFlags {
  lustre_supported = 0,
  wekafs_supported = 1,
  nfs_supported = 2,
  gpfs_supported = 3,
  nvme_supported = 4,
  nvmeof_supported = 5,
  scsi_supported = 6,
  scaleflux_csd_supported = 7,
  nvmesh_supported = 8,
  beegfs_supported = 9,
  nvme_p2p_supported = 11,
  scatefs_supported = 12,
};

enum class FeatureFlags {
  dyn_routing_supported,
  batch_io_supported,
  streams_supported,
  parallel_io_supported,
};

enum class SizeTConfigParameter {
  profile_stats,
  execution_max_io_queue_depth,
  execution_max_io_threads,
  execution_min_io_threshold_size_kb,
  execution_max_request_parallelism,
  properties_max_direct_io_size_kb,
  properties_max_device_cache_size_kb,
  properties_per_buffer_cache_size_kb,
  properties_max_device_pinned_mem_size_kb,
  properties_io_batchsize,
  pollthreshold_size_kb,
  properties_batch_io_timeout_ms,
};

enum class BoolConfigParameter {
  properties_use_poll_mode,
  properties_allow_compat_mode,
  force_compat_mode,
  fs_misc_api_check_aggressive,
  execution_parallel_io,
  profile_nvtx,
  properties_allow_system_memory,
  use_pcip2pdma,
  prefer_io_uring,
  force_odirect_mode,
  skip_topology_detection,
  stream_memops_bypass,
};

enum class StringConfigParameter { logging_level, env_logfile_path, log_dir };

}  // namespace vramp

template <>
struct std::is_error_code_enum<vramp::OpError> : std::true_type {};
