#include "cli/listing.hpp"

#include <nlohmann/json.hpp>

#include <set>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "device/discovery.hpp"
#include "model/description.hpp"
#include "model/file_check.hpp"
#include "protocol/client.hpp"
#include "suspend/listing.hpp"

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
  Json entry = {{"kind", "process"},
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
  entry.update(savings_json(process.savings));
  return entry;
}

std::set<pid_t> users_of(const detail::BundleRecord& object) {
  return {object.user_pids.begin(), object.user_pids.end()};
}

/// "unchanged", "changed", "none" or "unchecked" for each bundle. Files that do not answer within a
/// second are left unchecked, so that a hung file system cannot hold up the listing.
std::vector<std::string> states_of_files(std::span<const detail::BundleRecord> bundles) {
  using State = detail::FileCheck::State;
  constexpr std::size_t kAtOnce = 32;
  std::vector<std::string> states(bundles.size(), "unchecked");
  int slow_rounds = 0;
  for (std::size_t first = 0; first < bundles.size() && slow_rounds < 2; first += kAtOnce) {
    std::vector<std::future<detail::FileCheck>> checks;
    for (const auto& bundle : bundles.subspan(first, std::min(kAtOnce, bundles.size() - first)))
      checks.push_back(detail::start_file_check(bundle.storage, bundle.source));
    const auto end = Deadline::Clock::now() + std::chrono::seconds(1);
    for (std::size_t at = 0; at < checks.size(); ++at) {
      if (checks[at].wait_until(end) != std::future_status::ready) continue;
      if (const State state = checks[at].get().state; state != State::unreadable)
        states[first + at] = state == State::unchanged ? "unchanged" : "changed";
      if (bundles[first + at].storage.locations.empty()) states[first + at] = "none";
    }
    if (Deadline::Clock::now() >= end) ++slow_rounds;
  }
  return states;
}

std::string pids_text(const detail::BundleRecord& record) {
  std::string users;
  for (const pid_t pid : users_of(record))
    users += (users.empty() ? "" : ",") + std::to_string(pid);
  return users.empty() ? "none" : users;
}

void print_bundles(std::span<const BundleInfo> bundles, std::span<const std::string> files) {
  Table table("llrrrrl");
  table.add({"NAME", "DEVICE", "SIZE", "TENSORS", "GENERATION", "USERS", "SOURCE"});
  auto state = files.begin();
  for (const BundleInfo& bundle : bundles) {
    std::string source = bundle.source;
    if (*state == "none") {
      source += source.empty() ? "(from memory)" : " (no local files)";
    } else if (*state != "unchanged") {
      source += " (files " + *state + ')';
    }
    ++state;
    table.add({bundle.name, bundle.device, human_bytes(bundle.bytes),
               std::to_string(bundle.tensors), std::to_string(bundle.generation),
               bundle.parked ? "parked" : std::to_string(bundle.users), source});
  }
  table.print();
}

void print_dropped(std::span<const detail::BundleRecord> all) {
  print("These were dropped or replaced, and their memory stays while they are attached:\n");
  Table table("lllrrl");
  table.add({"NAME", "KIND", "DEVICE", "SIZE", "GENERATION", "PIDS"});
  for (const detail::BundleRecord& dropped : all) {
    const detail::StorageRecord& record = dropped.storage;
    table.add({dropped.name, std::string(to_string(record.traits.kind)),
               detail::local_device_name(record.device_uuid), human_bytes(record.bytes),
               std::to_string(dropped.generation), pids_text(dropped)});
  }
  table.print();
}

/// It has a kind of its own, so that no program takes it for something that can be attached.
Json dropped_json(const detail::BundleRecord& dropped) {
  const detail::StorageRecord& record = dropped.storage;
  return {{"kind", "dropped"},
          {"name", dropped.name},
          {"device", detail::local_device_name(record.device_uuid)},
          {"bytes", record.bytes},
          {"state", "dropped"},
          {"former_kind", to_string(record.traits.kind)},
          {"generation", dropped.generation},
          {"users", dropped.users},
          {"pids", users_of(dropped)}};
}

void print_objects(std::span<const detail::BundleRecord> objects) {
  Table table("lllrll");
  table.add({"NAME", "KIND", "DEVICE", "SIZE", "USERS", "TYPE"});
  for (const detail::BundleRecord& object : objects) {
    const detail::StorageRecord& record = object.storage;
    table.add({object.name, std::string(to_string(record.traits.kind)),
               detail::local_device_name(record.device_uuid), human_bytes(record.bytes),
               pids_text(object), summary_of(record.traits)});
  }
  table.print();
}

void print_processes(std::span<const ListedProcess> processes) {
  constexpr std::size_t kLongestCommand = 60;
  Table table("rlllrrrrrl");
  table.add({"PID", "NAME", "STATE", "DEVICE", "GPU", "HOST", "DISK", "FILES", "ZEROS", "COMMAND"});
  for (const ListedProcess& process : processes) {
    const bool too_long = process.command.size() > kLongestCommand;
    table.add({std::to_string(process.pid), process.name, state_of(process), devices_of(process),
               human_bytes(process.gpu_bytes), human_bytes(process.host_bytes),
               human_bytes(process.disk_bytes), human_bytes(process.savings.file_bytes),
               human_bytes(process.savings.zero_bytes),
               process.command.substr(0, kLongestCommand) + (too_long ? "..." : "")});
  }
  table.print();
  for (const ListedProcess& process : processes) print_why_copied(process.pid, process.savings);
}

}  // namespace

Json savings_json(const detail::Savings& savings) {
  return {{"file_bytes", savings.file_bytes},
          {"zero_bytes", savings.zero_bytes},
          {"why_copied", savings.why_copied.empty() ? Json() : Json(savings.why_copied)}};
}

void print_why_copied(pid_t pid, const detail::Savings& savings) {
  if (savings.why_copied.empty()) return;
  print(detail::text("The weights of process {} were copied: {}.\n", pid,
                     detail::printable(savings.why_copied)));
}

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
  const std::vector<std::string> files = states_of_files(named.bundles);
  const std::vector<ListedProcess> processes = detail::list_processes();
  if (format == Format::json) {
    Json report = Json::array();
    for (std::size_t at = 0; at < bundles.size(); ++at) {
      report.push_back(bundle_json(bundles[at]));
      if (files[at] != "unchanged") report.back()["files"] = files[at];
    }
    for (const auto& object : named.objects) report.push_back(object_json(object));
    for (const auto& dropped : named.dropped) report.push_back(dropped_json(dropped));
    for (const ListedProcess& process : processes) report.push_back(process_json(process));
    print_json(report);
    return;
  }
  bool is_first = true;
  const auto section = [&](bool wanted) {
    if (wanted && !std::exchange(is_first, false)) print("\n");
    return wanted;
  };
  if (section(!bundles.empty() ||
              (named.objects.empty() && named.dropped.empty() && processes.empty())))
    print_bundles(bundles, files);
  if (section(!named.objects.empty())) print_objects(named.objects);
  if (section(!named.dropped.empty())) print_dropped(named.dropped);
  if (section(!processes.empty())) print_processes(processes);
}

}  // namespace vramp::cli
