#include "doctor/checks.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <numeric>

#include "base/text.hpp"
#include "device/checkpoint_driver.hpp"
#include "device/discovery.hpp"
#include "device/fingerprint.hpp"
#include "device/gds.hpp"
#include "device/gpu_usage.hpp"
#include "device/shared_region.hpp"
#include "protocol/budget.hpp"
#include "protocol/client.hpp"
#include "saving/criu.hpp"
#include "suspend/launch.hpp"
#include "transfer/disk_lane.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/native.hpp"
#include "vramp/version.hpp"

namespace vramp::detail {
namespace {

Finding explained(Health health, const std::string& name, const Error& error) {
  const std::string message = error.what();
  const auto advice = message.find('\n');
  return {health, name, message.substr(0, advice),
          advice == std::string::npos ? "" : message.substr(advice + 1)};
}

/// `check` fills in the finding. If it throws, the error's cause and advice do.
template <class Check>
Finding examine(const std::string& name, Check check) {
  Finding finding{.name = name, .detail = {}};
  try {
    check(finding);
  } catch (const Error& error) {
    finding = explained(Health::failed, name, error);
  }
  return finding;
}

void check_driver(Finding& finding) {
  const GpuSurvey& survey = survey_gpus();
  if (survey.gpus.empty()) {
    const NoGpu& why = survey.absence;
    finding = {why.is_fault ? Health::failed : Health::limited, finding.name, why.problem,
               why.advice};
    return;
  }
  finding.detail = text("supports CUDA {}, {}", cuda_version_name(survey.driver_version),
                        count_of(survey.gpus.size(), "GPU"));
}

/// The path of a load and an attach, in small.
void check_device(Device& device, Finding& finding) {
  std::array<unsigned char, 4096> sent{};
  std::array<unsigned char, sent.size()> received{};
  std::iota(sent.begin(), sent.end(), 1);
  const MemoryInfo memory = device.memory();
  const SharedRegion shared = create_shared_region(device, sent.size());
  const Region imported =
      import_region(device, shared.descriptors, shared.piece_sizes, Access::read);
  Pipeline& pipeline = Pipeline::of(device);
  PlainBytes source(std::as_writable_bytes(std::span(sent)));
  PlainBytes target(std::as_writable_bytes(std::span(received)));
  pipeline.copy(Direction::upload, source,
                std::array{CopyRange{{shared.region.data(), sent.size()}}});
  pipeline.copy(Direction::download, target, std::array{CopyRange{{imported.data(), sent.size()}}});
  if (sent != received) {
    throw Error(Errc::device_failure, device.name(),
                "bytes written to shared memory came back different");
  }
  finding.detail =
      text("{}, {} of {} free; loading and sharing work", device.backend().identity().model,
           human_bytes(memory.free), human_bytes(memory.total));
}

void check_suspension(Finding& finding) {
  const int version = survey_gpus().driver_version;
  finding.detail = "the driver can checkpoint, and `vramp run` has its library";
  if (version < kCheckpointVersion) {
    finding = {Health::limited, finding.name,
               text("the driver is for CUDA {}, and cannot checkpoint", cuda_version_name(version)),
               "Update it to 570 or later."};
    return;
  }
  try {
    preload_library();
    read_gpu_usage();
  } catch (const Error& error) {
    finding = explained(Health::limited, finding.name, error);
  }
}

/// Without it a suspension only copies more.
void check_kernel(Finding& finding) {
  const std::string ptx = ptx_version(kernel_ptx());
  const std::string needs = text("PTX {}, for a driver of CUDA {} or later", ptx,
                                 cuda_version_name(min_cuda_version(ptx)));
  finding.detail = "runs; it is machine code and " + needs;
  Device& gpu = *survey_gpus().gpus.front();
  const Region region = Region::create(gpu, 1);
  try {
    fingerprint_chunks(gpu, std::array{std::span(region.data(), region.size())}, 0);
  } catch (const Error&) {
    finding = {Health::limited, finding.name,
               "does not run, so a suspend copies zero and unchanged chunks too; it is " + needs,
               "Update the driver, or build vramp with the CUDA toolkit of this one."};
  }
}

void check_saving(Finding& finding) {
  try {
    finding.detail = text("CRIU {} can save and restore programs", require_criu());
    require_kernel_for_criu();
  } catch (const Error& error) {
    finding = explained(Health::limited, finding.name, error);
  }
}

void check_keeper(Finding& finding) {
  const auto listing = request_listing({}, StartKeeper::always);
  finding.detail =
      text("process {} in {}, holding {}", listing.pid.value_or(0),
           keeper_directory_setting().native(), count_of(listing.bundles.size(), "bundle"));
}

void check_budget(Finding& finding) {
  const auto directory = KeeperDirectory::open(keeper_directory_setting());
  const Budget budget = directory ? Budget::read(*directory) : Budget();
  finding.detail = budget.gpus.empty() && !budget.host ? "none is set" : "set; see `vramp budget`";
}

void check_workers(Finding& finding) {
  const auto workers = PipelineOptions::for_this_process().workers;
  finding.detail = text("{} for transfers", count_of(workers, "thread"));
  if (workers >= 12) return;
  finding.status = Health::limited;
  finding.fix =
      "It takes about 12 to fill a PCIe 5 link from the page cache. Give the process more CPUs.";
}

void check_engine(Finding& finding) {
  if (gds_setting()) {
    gds_library();
    finding.detail = text("NVIDIA's GPUDirect Storage, by {}", gds_library_setting());
    return;
  }
  finding.detail = "vramp's, through pinned host memory";
  const bool has_module = std::filesystem::exists("/proc/driver/nvidia-fs");
  std::error_code none;
  const bool has_peer_memory = std::ranges::any_of(
      std::filesystem::directory_iterator("/sys/bus/pci/drivers/nvidia", none),
      [](const auto& gpu) { return access((gpu.path() / "p2pmem").c_str(), F_OK) == 0; });
  if (!has_module && !has_peer_memory) return;
  finding.detail += text(", though this machine has {}", has_module ? "nvidia-fs" : "P2P DMA");
  finding.fix = "VRAMP_ENGINE=gds may be faster for files that are not in the page cache.";
}

void check_io_uring(Finding& finding) {
  const int refusal = io_uring_refusal();
  finding.detail = "available for reads from the disk";
  if (refusal == 0) return;
  finding = {Health::limited, finding.name,
             text("unavailable ({}), so threads read the disk instead",
                  std::generic_category().message(refusal)),
             "That is about as fast. To allow it, see kernel.io_uring_disabled and the container's "
             "seccomp profile."};
}

void check_huge_pages(Finding& finding) {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  finding.detail = "available for pinned memory";
  if (!modes.empty() && modes.find("[never]") == std::string::npos) return;
  finding = {Health::limited, finding.name, "off, which slows the first load in each process",
             "As root: echo madvise > /sys/kernel/mm/transparent_hugepage/enabled"};
}

}  // namespace

std::string_view to_string(Health health) {
  if (health == Health::ok) return "ok";
  return health == Health::limited ? "limited" : "failed";
}

std::vector<Finding> examine_machine() {
  std::vector<Finding> findings{{Health::ok, "vramp", text("version {}", version())},
                                examine("driver", check_driver)};
  std::vector<Device*> devices;
  if (findings.back().status == Health::ok) devices = survey_gpus().gpus;
  devices.push_back(&Device::open("host"));
  for (Device* device : devices) {
    findings.push_back(
        examine(device->name(), [&](Finding& finding) { check_device(*device, finding); }));
  }
  if (devices.size() > 1) {
    findings.push_back(examine("suspend", check_suspension));
    findings.push_back(examine("kernel", check_kernel));
  }
  findings.push_back(examine("save", check_saving));
  findings.push_back(examine("keeper", check_keeper));
  findings.push_back(examine("budget", check_budget));
  findings.push_back(examine("file engine", check_engine));
  findings.push_back(examine("cpus", check_workers));
  findings.push_back(examine("io_uring", check_io_uring));
  findings.push_back(examine("huge pages", check_huge_pages));
  return findings;
}

}  // namespace vramp::detail
