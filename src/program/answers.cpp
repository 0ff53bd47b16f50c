#include "program/answers.hpp"

#include "base/mutex.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/discovery.hpp"
#include "program/contexts.hpp"
#include "program/program.hpp"

namespace vramp::detail {
namespace {

KnownGpu describe_gpu(const Driver& driver, CUdevice device) {
  KnownGpu gpu;
  for (int number = 1; number < CU_DEVICE_ATTRIBUTE_MAX; ++number) {
    const auto attribute = static_cast<CUdevice_attribute>(number);
    if (int value = 0; driver.cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS)
      gpu.attributes[attribute] = value;
  }
  driver.cuDeviceGetName(gpu.name.data(), static_cast<int>(gpu.name.size()) - 1, device);
  driver.cuDeviceGetUuid(&gpu.uuid, device);
  driver.cuDeviceTotalMem(&gpu.total, device);
  return gpu;
}

void renew_answers(Answers& answers, const std::function<MemoryInfo(Device&)>& memory_of) {
  const GpuSurvey& survey = survey_gpus();
  const Driver& driver = started_driver();
  answers.version = survey.driver_version;
  int active = 0;
  for (Device* gpu : survey.gpus) {
    Context& context = context_of(gpu->backend());
    const auto ordinal = static_cast<std::size_t>(gpu->ordinal());
    if (answers.gpus.size() == ordinal)
      answers.gpus.push_back(describe_gpu(driver, context.device()));
    KnownGpu& described = answers.gpus[ordinal];
    driver.cuDevicePrimaryCtxGetState(context.device(), &described.flags, &described.is_active);
    if (described.is_active == 0) continue;
    answers.context = context.if_active();
    answers.device = context.device();
    answers.memory = memory_of(*gpu);
    ++active;
  }
  if (active != 1 || has_own_contexts()) answers.context = nullptr;
}

}  // namespace

void prepare_answers(const std::function<MemoryInfo(Device&)>& memory_of) {
  process_local<Guarded<Answers>>().with(
      [&](Answers& answers) { renew_answers(answers, memory_of); });
}

}  // namespace vramp::detail
