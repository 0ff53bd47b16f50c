// The program's questions about memory, devices and finished work. They are no sign of activity,
// and while the process sleeps they are answered without the driver, which would not return.

#include "agent/visible_memory.hpp"
#include "base/mutex.hpp"
#include "device/discovery.hpp"
#include "interpose/hook.hpp"
#include "program/answers.hpp"

namespace vramp::detail {
namespace {

using Answer = std::optional<CUresult>;

thread_local CUcontext this_threads_context = nullptr;  // Null also if it is not known.

CUresult hook_switch_context(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) note_current_context();
  return result;
}

const std::string& uuid_of(CUdevice device) {
  return survey_gpus().gpus.at(static_cast<std::size_t>(device))->uuid();
}

CUresult hook_total_memory(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS)
    call.result() = visible_total(uuid_of(call.argument<CUdevice>(1)), call.result());
  return result;
}

CUresult hook_memory_info(const DriverCall& call) {
  const CUresult result = call.proceed();
  auto* const free = call.argument<std::size_t*>(0);
  auto* const total = call.argument<std::size_t*>(1);
  CUdevice device = 0;
  if (result != CUDA_SUCCESS || free == nullptr || total == nullptr ||
      started_driver().cuCtxGetDevice(&device) != CUDA_SUCCESS)
    return result;
  const std::string& uuid = uuid_of(device);
  const StepOutside outside;  // A wait for the keeper is no work in flight.
  const MemoryInfo told = visible_memory(uuid, {*free, *total});
  *free = told.free;
  *total = told.total;
  return result;
}

template <class T>
Answer put(const DriverCall& call, std::size_t position, T value) {
  if (call.argument<T*>(position) == nullptr) return std::nullopt;
  *call.argument<T*>(position) = value;
  return CUDA_SUCCESS;
}

template <Answer (*Give)(const DriverCall&, const Answers&)>
Answer known(const DriverCall& call) {
  return process_local<Guarded<Answers>>().with(
      [&](const Answers& answers) { return Give(call, answers); });
}

/// For a thread whose current context is the only one.
template <Answer (*Give)(const DriverCall&, const Answers&)>
Answer in_context(const DriverCall& call, const Answers& answers) {
  return answers.context != nullptr && this_threads_context == answers.context ? Give(call, answers)
                                                                               : std::nullopt;
}

/// For a GPU, which is the argument at `Position`.
template <std::size_t Position, Answer (*Give)(const DriverCall&, const KnownGpu&)>
Answer about_gpu(const DriverCall& call, const Answers& answers) {
  const auto ordinal = call.argument<unsigned>(Position);
  return ordinal < answers.gpus.size() ? Give(call, answers.gpus[ordinal]) : std::nullopt;
}

Answer the_context(const DriverCall& call, const Answers& answers) {
  return put(call, 0, answers.context);
}
Answer the_device(const DriverCall& call, const Answers& answers) {
  return put(call, 0, answers.device);
}
Answer the_version(const DriverCall& call, const Answers& answers) {
  return put(call, 0, answers.version);
}
Answer the_count(const DriverCall& call, const Answers& answers) {
  return put(call, 0, static_cast<int>(answers.gpus.size()));
}
Answer the_same_context(const DriverCall& call, const Answers& answers) {
  return call.argument<CUcontext>(0) == answers.context ? Answer(CUDA_SUCCESS) : std::nullopt;
}
Answer the_memory(const DriverCall& call, const Answers& answers) {
  return put(call, 0, answers.memory.free) ? put(call, 1, answers.memory.total) : std::nullopt;
}

Answer its_ordinal(const DriverCall& call, const KnownGpu& /*gpu*/) {
  return put(call, 0, call.argument<CUdevice>(1));
}
Answer its_uuid(const DriverCall& call, const KnownGpu& gpu) { return put(call, 0, gpu.uuid); }
Answer its_size(const DriverCall& call, const KnownGpu& gpu) {
  return put(call, 0, visible_total(uuid_of(call.argument<CUdevice>(1)), gpu.total));
}
Answer its_state(const DriverCall& call, const KnownGpu& gpu) {
  return put(call, 1, gpu.flags) ? put(call, 2, gpu.is_active) : std::nullopt;
}
Answer its_attribute(const DriverCall& call, const KnownGpu& gpu) {
  const auto found = gpu.attributes.find(call.argument<CUdevice_attribute>(1));
  return found != gpu.attributes.end() ? put(call, 0, found->second) : std::nullopt;
}
Answer its_name(const DriverCall& call, const KnownGpu& gpu) {
  if (call.argument<char*>(0) == nullptr || call.argument<int>(1) <= 0) return std::nullopt;
  std::snprintf(call.argument<char*>(0), call.argument<unsigned>(1), "%s", gpu.name.data());
  return CUDA_SUCCESS;
}

/// All work had finished before it fell asleep.
Answer finished(const DriverCall& /*call*/) { return CUDA_SUCCESS; }
Answer not_capturing(const DriverCall& call) { return put(call, 1, CU_STREAM_CAPTURE_STATUS_NONE); }

constexpr std::array kQueryHooks{
    Hook{"cuCtxGetCurrent", nullptr, known<in_context<the_context>>},
    Hook{"cuCtxGetDevice", nullptr, known<in_context<the_device>>},
    Hook{"cuCtxGetDevice_v2", nullptr, known<in_context<the_device>>},
    Hook{"cuCtxSetCurrent", hook_switch_context, known<in_context<the_same_context>>},
    Hook{"cuCtxPushCurrent", hook_switch_context, never_answered},
    Hook{"cuCtxPushCurrent_v2", hook_switch_context, never_answered},
    Hook{"cuCtxPopCurrent", hook_switch_context, never_answered},
    Hook{"cuCtxPopCurrent_v2", hook_switch_context, never_answered},
    Hook{"cuMemGetInfo_v2", hook_memory_info, known<in_context<the_memory>>},
    Hook{"cuDriverGetVersion", nullptr, known<the_version>},
    Hook{"cuDeviceGetCount", nullptr, known<the_count>},
    Hook{"cuDeviceGet", nullptr, known<about_gpu<1, its_ordinal>>},
    Hook{"cuDeviceGetUuid", nullptr, known<about_gpu<1, its_uuid>>},
    Hook{"cuDeviceGetUuid_v2", nullptr, known<about_gpu<1, its_uuid>>},
    Hook{"cuDeviceTotalMem_v2", hook_total_memory, known<about_gpu<1, its_size>>},
    Hook{"cuDeviceGetName", nullptr, known<about_gpu<2, its_name>>},
    Hook{"cuDeviceGetAttribute", nullptr, known<about_gpu<2, its_attribute>>},
    Hook{"cuDevicePrimaryCtxGetState", nullptr, known<about_gpu<0, its_state>>},
    Hook{"cuStreamQuery", nullptr, finished},
    Hook{"cuStreamIsCapturing", nullptr, not_capturing},
};

}  // namespace

std::span<const Hook> query_hooks() { return kQueryHooks; }

void note_current_context() { this_threads_context = current_context(); }

}  // namespace vramp::detail
