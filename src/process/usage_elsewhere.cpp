#include "process/usage_elsewhere.hpp"

#include "base/child.hpp"
#include "base/wire.hpp"
#include "protocol/launcher.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

struct SentUsage {
  std::string uuid;
  MemoryInfo memory;

  static auto fields(auto& self) {
    return std::tie(self.uuid, self.memory.free, self.memory.total);
  }
};

}  // namespace

std::string encoded_gpu_usage() {
  std::vector<SentUsage> all;
  for (const GpuUsage& gpu : read_gpu_usage()) all.push_back({gpu.uuid, gpu.memory});
  WireWriter writer;
  writer.put(all);
  return writer.bytes();
}

std::vector<GpuUsage> read_gpu_usage_elsewhere(const Deadline& deadline) {
  const std::string output =
      Child({keeper_program(), std::string(kGpuUsageArgument)}).finish(deadline);
  WireReader reader(output);
  std::vector<SentUsage> sent;
  reader.get(sent);
  if (!reader.finished()) throw Error(Errc::device_failure, "nvml", "cannot read the GPUs' memory");
  std::vector<GpuUsage> all;
  all.reserve(sent.size());
  for (const auto& [uuid, memory] : sent) all.push_back({uuid, memory, {}});
  return all;
}

}  // namespace vramp::detail
