#include "cli/listing.hpp"

#include <nlohmann/json.hpp>

#include <set>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "device/discovery.hpp"
#include "model/description.hpp"
#include "process/listing.hpp"
#include "share/client.hpp"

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

std::set<pid_t> users_of(const detail::BundleRecord& object) {
  return {object.user_pids.begin(), object.user_pids.end()};
}

void print_bundles(std::span<const BundleInfo> bundles) {
  Table table("llrrrrl");
  table.add({"NAME", "DEVICE", "SIZE", "TENSORS", "GENERATION", "USERS", "SOURCE"});
  for (const BundleInfo& bundle : bundles) {
    table.add({bundle.name, bundle.device, human_bytes(bundle.bytes),
               std::to_string(bundle.tensors), std::to_string(bundle.generation),
               bundle.parked ? "parked" : std::to_string(bundle.users), bundle.source});
  }
  table.print();
}

void print_objects(std::span<const detail::BundleRecord> objects) {
  Table table("lllrll");
  table.add({"NAME", "KIND", "DEVICE", "SIZE", "USERS", "TYPE"});
  for (const detail::BundleRecord& object : objects) {
    const detail::StorageRecord& record = object.storage;
    std::string users;
    for (const pid_t pid : users_of(object))
      users += (users.empty() ? "" : ",") + std::to_string(pid);
    table.add({object.name, std::string(to_string(record.traits.kind)),
               detail::local_device_name(record.device_uuid), human_bytes(record.bytes),
               users.empty() ? "none" : users, summary_of(record.traits)});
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
          {"state", bundle.parked ? "parked" : "resident"},
          {"device_uuid", bundle.device_uuid},
          {"source", bundle.source.native()}};
}

Json object_json(const detail::BundleRecord& object) {
  constexpr std::array kTenures{"last_user", "until_dropped", "creator"};
  const detail::StorageRecord& record = object.storage;
  return {{"kind", to_string(record.traits.kind)},
          {"name", object.name},
          {"device", detail::local_device_name(record.device_uuid)},
          {"bytes", record.bytes},
          {"type", summary_of(record.traits)},
          {"lifetime", kTenures.at(static_cast<std::size_t>(record.traits.tenure))},
          {"users", object.users},
          {"pids", users_of(object)}};
}

void list(Format format) {
  const detail::KeeperListing named = detail::request_listing({});
  std::vector<BundleInfo> bundles;
  std::ranges::transform(named.bundles, std::back_inserter(bundles), detail::describe);
  const std::vector<ListedProcess> processes = detail::list_processes();
  if (format == Format::json) {
    Json report = Json::array();
    for (const BundleInfo& bundle : bundles) report.push_back(bundle_json(bundle));
    for (const auto& object : named.objects) report.push_back(object_json(object));
    for (const ListedProcess& process : processes) report.push_back(process_json(process));
    print_json(report);
    return;
  }
  bool is_first = true;
  const auto section = [&](bool wanted) {
    if (wanted && !std::exchange(is_first, false)) print("\n");
    return wanted;
  };
  if (section(!bundles.empty() || (named.objects.empty() && processes.empty())))
    print_bundles(bundles);
  if (section(!named.objects.empty())) print_objects(named.objects);
  if (section(!processes.empty())) print_processes(processes);
}

}  // namespace vramp::cli
