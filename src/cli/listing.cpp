#include "cli/listing.hpp"

#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "process/listing.hpp"

namespace vramp::cli {
namespace {

using detail::human_bytes, detail::ListedProcess;

std::string devices_of(const ListedProcess& process) {
  std::string all;
  for (const std::string& device : process.devices) all += (all.empty() ? "" : ",") + device;
  return all.empty() ? "none" : all;
}

std::string state_of(const ListedProcess& process) {
  return process.state ? to_string(*process.state) : "unreachable";
}

Json process_json(const ListedProcess& process) {
  return {{"kind", "process"},
          {"name", process.name.empty() ? std::to_string(process.pid) : process.name},
          {"device", devices_of(process)},
          {"bytes", process.bytes},
          {"pid", process.pid},
          {"pids", process.cuda_pids},
          {"state", state_of(process)},
          {"gpu_bytes", process.gpu_bytes},
          {"host_bytes", process.host_bytes},
          {"disk_bytes", process.disk_bytes},
          {"folder", process.folder.empty() ? Json() : Json(process.folder)},
          {"command", process.command}};
}

void print_bundles(std::span<const BundleInfo> bundles) {
  Table table("llrrrrl");
  table.add({"NAME", "DEVICE", "SIZE", "TENSORS", "GENERATION", "USERS", "SOURCE"});
  for (const BundleInfo& bundle : bundles) {
    table.add({bundle.name, bundle.device, human_bytes(bundle.bytes),
               std::to_string(bundle.tensors), std::to_string(bundle.generation),
               std::to_string(bundle.users), bundle.source});
  }
  table.print();
}

void print_processes(std::span<const ListedProcess> processes) {
  constexpr std::size_t kLongestCommand = 60;
  Table table("rlllrrrl");
  table.add({"PID", "NAME", "STATE", "DEVICE", "GPU", "HOST", "DISK", "COMMAND"});
  for (const ListedProcess& process : processes) {
    const bool too_long = process.command.size() > kLongestCommand;
    table.add({std::to_string(process.pid), process.name, state_of(process), devices_of(process),
               human_bytes(process.gpu_bytes), human_bytes(process.host_bytes),
               human_bytes(process.disk_bytes),
               process.command.substr(0, kLongestCommand) + (too_long ? "..." : "")});
  }
  table.print();
}

}  // namespace

Json bundle_json(const BundleInfo& bundle) {
  return {{"kind", "bundle"},
          {"name", bundle.name},
          {"device", bundle.device},
          {"bytes", bundle.bytes},
          {"tensors", bundle.tensors},
          {"generation", bundle.generation},
          {"users", bundle.users},
          {"device_uuid", bundle.device_uuid},
          {"source", bundle.source.native()}};
}

void list(Format format) {
  const std::vector<BundleInfo> bundles = list_bundles();
  const std::vector<ListedProcess> processes = detail::list_processes();
  if (format == Format::json) {
    Json report = Json::array();
    for (const BundleInfo& bundle : bundles) report.push_back(bundle_json(bundle));
    for (const ListedProcess& process : processes) report.push_back(process_json(process));
    print_json(report);
    return;
  }
  if (!bundles.empty() || processes.empty()) print_bundles(bundles);
  if (!bundles.empty() && !processes.empty()) print("\n");
  if (!processes.empty()) print_processes(processes);
}

}  // namespace vramp::cli
