#include "vramp/device.hpp"

#include <charconv>
#include <deque>
#include <optional>

#include "base/mutex.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/discovery.hpp"
#include "device/host/host_backend.hpp"
#include "vramp/error.hpp"

namespace vramp {
namespace detail {
namespace {

struct HostDevice {
  Device device{make_host_backend()};
};

struct Gpus {
  Mutex mutex;
  std::deque<Device> devices GUARDED_BY(mutex);
  std::optional<GpuSurvey> survey GUARDED_BY(mutex);
};

Device& open_gpu(std::string_view name) {
  const GpuSurvey& survey = survey_gpus();
  if (survey.gpus.empty()) {
    throw Error(Errc::no_device, std::string(name),
                text("cannot use {}: {}", name, survey.absence.problem), survey.absence.advice);
  }
  if (name == "cuda") return *survey.gpus.at(current_gpu_ordinal(survey.gpus[0]->backend()));
  std::string visible;
  for (Device* gpu : survey.gpus) {
    if (gpu->name() == name || gpu->uuid() == name) return *gpu;
    visible += text("{}{} ({})", visible.empty() ? "" : ", ", gpu->name(), gpu->uuid());
  }
  throw Error(Errc::no_device, std::string(name),
              text("cannot use {}: this process sees only {}", name, visible),
              "Check CUDA_VISIBLE_DEVICES.");
}

/// PyTorch and safetensors call it the CPU.
bool is_host_name(std::string_view name) {
  return name == "host" || name == "cpu" || name == "cpu:0";
}

}  // namespace

std::string cuda_version_name(int version) {
  return text("{}.{}", version / 1000, version % 1000 / 10);
}

bool is_device_name(std::string_view name) {
  if (name == "auto" || is_host_name(name) || name == "cuda" || name.starts_with("GPU-"))
    return true;
  if (!name.starts_with("cuda:")) return false;
  name.remove_prefix(5);
  return !name.empty() && name.find_first_not_of("0123456789") == std::string_view::npos;
}

const GpuSurvey& survey_gpus() {
  auto& gpus = process_local<Gpus>();
  const MutexLock lock(gpus.mutex);
  if (gpus.survey) return *gpus.survey;
  CudaSurvey found = survey_cuda();
  GpuSurvey survey{{}, found.driver_version, found.absence};
  for (auto& backend : found.backends) {
    survey.gpus.push_back(&gpus.devices.emplace_back(std::move(backend)));
  }
  return gpus.survey.emplace(std::move(survey));
}

std::array<char, 16> parse_uuid(const std::string& name) {
  std::string digits = name.starts_with("GPU-") ? name.substr(4) : "";
  std::erase(digits, '-');
  std::array<char, 16> uuid{};
  if (digits.size() != 2 * uuid.size() ||
      digits.find_first_not_of("0123456789abcdefABCDEF") != std::string::npos) {
    throw Error(Errc::invalid_argument, name, text("{} is not a GPU's UUID", quote(name)),
                "`nvidia-smi -L` lists them.");
  }
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    unsigned char byte = 0;
    std::from_chars(&digits[2 * i], &digits[(2 * i) + 2], byte, 16);
    uuid[i] = static_cast<char>(byte);
  }
  return uuid;
}

std::string local_device_name(const std::string& uuid) {
  try {
    return Device::open(uuid).name();
  } catch (const Error&) {
    return uuid;
  }
}

}  // namespace detail

Device& Device::open(std::string_view name) {
  if (name == "auto") {
    const detail::GpuSurvey& survey = detail::survey_gpus();
    name = survey.gpus.empty() && !survey.absence.is_fault ? "host" : "cuda";
  }
  if (detail::is_host_name(name)) return detail::process_local<detail::HostDevice>().device;
  if (detail::is_device_name(name)) return detail::open_gpu(name);
  throw Error(Errc::invalid_argument, std::string(name),
              detail::text("{} is not a device", detail::quote(name)),
              "Use auto, cuda, cuda:N, a GPU's UUID, or host.");
}

Device::Device(std::unique_ptr<detail::Backend> backend) : backend_(std::move(backend)) {}
Device::~Device() { backend_->services().clear(); }

DeviceKind Device::kind() const noexcept { return backend_->identity().kind; }
const std::string& Device::name() const noexcept { return backend_->identity().name; }
int Device::ordinal() const noexcept { return backend_->identity().ordinal; }
const std::string& Device::uuid() const noexcept { return backend_->identity().uuid; }

MemoryInfo Device::memory() const {
  detail::require_own(*this);
  return backend_->memory();
}

}  // namespace vramp
