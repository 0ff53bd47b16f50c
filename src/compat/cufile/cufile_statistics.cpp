#include "compat/cufile/cufile_statistics.hpp"

#include <algorithm>
#include <bit>

#include "base/mutex.hpp"
#include "compat/cufile/cufile_boundary.hpp"
#include "device/discovery.hpp"

namespace vramp::compat {
namespace {

struct Statistics {
  std::atomic<int> level{0};
  std::atomic<bool> stopped{false};
  vramp::detail::Mutex mutex;
  CUfileStatsLevel3_t all GUARDED_BY(mutex){};
};

Statistics& statistics() { return detail::process_local<Statistics>(); }

template <class Change>
void while_counting(Change change) noexcept {
  Statistics& state = statistics();
  if (state.level == 0 || state.stopped) return;
  const vramp::detail::MutexLock lock(state.mutex);
  change(state.all);
}

std::uint64_t microseconds_since(Moment start) {
  return static_cast<std::uint64_t>(
      std::chrono::ceil<std::chrono::microseconds>(std::chrono::steady_clock::now() - start)
          .count());
}

std::uint64_t mean(std::uint64_t sum, std::uint64_t count) { return count > 0 ? sum / count : 0; }

std::uint64_t each_second(std::uint64_t amount, std::uint64_t microseconds) {
  return microseconds > 0 ? static_cast<std::uint64_t>(static_cast<double>(amount) * 1e6 /
                                                       static_cast<double>(microseconds))
                          : 0;
}

/// Rates are over the time spent in the calls.
CUfileStatsLevel3_t statistics_of_level(int level) {
  if (!driver_is_open()) refuse(OpError::driver_not_initialized);
  if (statistics().level < level) refuse(OpError::invalid_value);
  const vramp::detail::MutexLock lock(statistics().mutex);
  CUfileStatsLevel3_t all = statistics().all;
  CUfileStatsLevel1_t& basic = all.detailed.basic;
  basic.read_bw_bytes_per_sec = each_second(basic.read_bytes, basic.read_lat_sum_us);
  basic.write_bw_bytes_per_sec = each_second(basic.write_bytes, basic.write_lat_sum_us);
  basic.read_ops_per_sec = each_second(basic.read_ops.ok, basic.read_lat_sum_us);
  basic.write_ops_per_sec = each_second(basic.write_ops.ok, basic.write_lat_sum_us);
  basic.read_lat_avg_us = mean(basic.read_lat_sum_us, basic.read_ops.ok);
  basic.write_lat_avg_us = mean(basic.write_lat_sum_us, basic.write_ops.ok);
  basic.batch_submit_lat_avg_us = mean(basic.batch_submit_lat_sum_us, basic.batch_submit_ops.ok);
  basic.batch_submit_ops_per_sec =
      each_second(basic.batch_submit_ops.ok, basic.batch_submit_lat_sum_us);
  basic.batch_total_submit_ops = basic.batch_submit_ops;
  for (CUfilePerGpuStats_t& gpu : all.per_gpu_stats) {
    gpu.read_bw_bytes_per_sec = each_second(gpu.read_bytes, gpu.read_duration_us);
    gpu.write_bw_bytes_per_sec = each_second(gpu.writes_bytes, gpu.write_duration_us);
    gpu.n_posix_reads = gpu.n_total_reads;
    gpu.n_posix_writes = gpu.n_total_writes;
  }
  return all;
}

void name_gpus(CUfileStatsLevel3_t& all) {
  for (const Device* gpu : detail::survey_gpus().gpus) {
    if (all.num_gpus == std::size(all.per_gpu_stats)) break;
    std::ranges::copy(detail::parse_uuid(gpu->uuid()), all.per_gpu_stats[all.num_gpus++].uuid);
  }
}

CUfileError_t set_stopped(bool stopped) {
  return guarded([&] {
    if (!driver_is_open()) refuse(OpError::driver_not_initialized);
    statistics().stopped = stopped;
  });
}

}  // namespace

int statistics_level() noexcept { return statistics().level; }
void set_statistics_level(int level) noexcept { statistics().level = level; }

void count_call(Counter counter, bool succeeded) noexcept {
  while_counting([&](CUfileStatsLevel3_t& all) {
    CUfileOpCounter_t& calls = all.detailed.basic.*counter;
    ++(succeeded ? calls.ok : calls.err);
  });
}

void count_transfer(Opcode opcode, const Device* gpu, const detail::IoResult& result,
                    Moment start) noexcept {
  const bool reads = opcode == Opcode::read;
  count_call(reads ? &CUfileStatsLevel1_t::read_ops : &CUfileStatsLevel1_t::write_ops,
             !result.failure);
  while_counting([&](CUfileStatsLevel3_t& all) {
    CUfilePerGpuStats_t of_host{};
    const bool is_listed = gpu != nullptr && gpu->ordinal() < std::ssize(all.per_gpu_stats);
    CUfilePerGpuStats_t& one = is_listed ? all.per_gpu_stats[gpu->ordinal()] : of_host;
    if (result.failure) {
      ++(reads ? one.n_reads_err : one.n_writes_err);
      return;
    }
    const std::uint64_t took = microseconds_since(start);
    CUfileStatsLevel1_t& basic = all.detailed.basic;
    (reads ? basic.read_bytes : basic.write_bytes) += result.bytes;
    (reads ? basic.read_lat_sum_us : basic.write_lat_sum_us) += took;
    (reads ? one.read_bytes : one.writes_bytes) += result.bytes;
    (reads ? one.read_duration_us : one.write_duration_us) += took;
    ++(reads ? one.n_total_reads : one.n_total_writes);
    // Under 4 KiB, under 8 KiB, and so on.
    const auto bin = std::min<std::size_t>(std::bit_width(result.bytes / (4 * detail::kKiB)), 31);
    ++(reads ? all.detailed.read_size_kb_hist : all.detailed.write_size_kb_hist)[bin];
  });
}

void count_submission(std::span<const CUfileIOParams_t> entries, bool succeeded,
                      Moment start) noexcept {
  count_call(&CUfileStatsLevel1_t::batch_submit_ops, succeeded);
  if (!succeeded) return;
  while_counting([&](CUfileStatsLevel3_t& all) {
    CUfileStatsLevel1_t& basic = all.detailed.basic;
    basic.last_batch_read_bytes = basic.last_batch_write_bytes = 0;
    for (const CUfileIOParams_t& entry : entries)
      (entry.opcode == CUFILE_READ ? basic.last_batch_read_bytes : basic.last_batch_write_bytes) +=
          entry.u.batch.size;
    basic.batch_read_bytes += basic.last_batch_read_bytes;
    basic.batch_write_bytes += basic.last_batch_write_bytes;
    basic.batch_posix_enqueued_ops.ok += entries.size();
    basic.batch_submit_lat_sum_us += microseconds_since(start);
  });
}

}  // namespace vramp::compat

using namespace vramp;
using namespace vramp::compat;

CUfileError_t cuFileSetStatsLevel(int level) {
  return guarded([&] {
    if (level < 0 || level > 3) refuse(OpError::invalid_value);
    set_statistics_level(level);
  });
}

CUfileError_t cuFileGetStatsLevel(int* level) {
  return guarded([&] { required(level) = statistics_level(); });
}

CUfileError_t cuFileStatsStart() { return set_stopped(false); }
CUfileError_t cuFileStatsStop() { return set_stopped(true); }

CUfileError_t cuFileStatsReset() {
  return guarded([] {
    if (!driver_is_open()) refuse(OpError::driver_not_initialized);
    const vramp::detail::MutexLock lock(statistics().mutex);
    statistics().all = {};
  });
}

CUfileError_t cuFileGetStatsL1(CUfileStatsLevel1_t* stats) {
  return guarded([&] { required(stats) = statistics_of_level(1).detailed.basic; });
}

CUfileError_t cuFileGetStatsL2(CUfileStatsLevel2_t* stats) {
  return guarded([&] { required(stats) = statistics_of_level(2).detailed; });
}

CUfileError_t cuFileGetStatsL3(CUfileStatsLevel3_t* stats) {
  return guarded([&] { name_gpus(required(stats) = statistics_of_level(3)); });
}
