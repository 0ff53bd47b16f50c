#include "suspend/usage_elsewhere.hpp"

#include "base/child.hpp"
#include "base/detached.hpp"
#include "base/record.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

struct SentUsage {
  std::string uuid;
  MemoryInfo memory;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.uuid), field(2, self.memory.free), field(3, self.memory.total));
  }
};

struct UsageRecord {
  static constexpr RecordKind kKind = RecordKind::gpu_usage;

  std::vector<SentUsage> gpus;

  static auto fields(auto& self) { return std::tuple(field(1, self.gpus)); }
};

}  // namespace

std::string encoded_gpu_usage() {
  UsageRecord record;
  for (const GpuUsage& gpu : read_gpu_usage()) record.gpus.push_back({gpu.uuid, gpu.memory});
  return encode_record(record);
}

std::vector<GpuUsage> read_gpu_usage_elsewhere(const Deadline& deadline) {
  const std::string output =
      Child({keeper_program(), std::string(kGpuUsageArgument)}).finish(deadline);
  const auto record = decode_record<UsageRecord>(output);
  if (!record) throw Error(Errc::device_failure, "nvml", "cannot read the GPUs' memory");
  std::vector<GpuUsage> all;
  all.reserve(record->gpus.size());
  for (const auto& [uuid, memory] : record->gpus) all.push_back({uuid, memory, {}});
  return all;
}

}  // namespace vramp::detail
