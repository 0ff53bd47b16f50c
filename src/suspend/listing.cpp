#include "suspend/listing.hpp"

#include <set>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "device/discovery.hpp"
#include "suspend/family.hpp"
#include "suspend/footprint.hpp"
#include "suspend/process_files.hpp"
#include "suspend/roster.hpp"

namespace vramp::detail {
namespace {

/// `by_driver` is what NVML shows, or what was checkpointed.
void add_bytes(const Member& member, std::uint64_t by_driver, ListedProcess& listed) {
  std::uint64_t regions = 0;
  std::uint64_t left = 0;
  if (const AgentStatus* agent = member.agent()) {
    for (const auto& [uuid, bytes] : agent->regions) regions += bytes;
    for (const auto& [uuid, bytes] : agent->left) left += bytes;
    for (const auto& [uuid, bytes] : agent->detached) {
      regions += bytes;
      listed.host_bytes += bytes;
    }
    listed.host_bytes += agent->host_bytes;
    listed.disk_bytes += agent->disk_bytes;
    listed.savings.add(agent->savings);
    if (agent->disk_bytes > 0) listed.folder = agent->folder;
  }
  const std::uint64_t in_place = is_away(member.stage()) ? left : regions;
  by_driver = std::max(by_driver, in_place);
  (member.stage() == Stage::checkpointed ? listed.host_bytes : listed.gpu_bytes) += by_driver;
  listed.bytes += by_driver + regions - in_place;
}

void describe_family(const KeeperDirectory& directory, std::span<const GpuUsage> usage,
                     std::span<const Member> family, ListedProcess& listed) {
  listed.state = state_of(family);
  std::set<std::string> uuids;
  for (const Member& member : family) {
    const ProcessHandle& process = member.process().handle();
    const Footprint footprint =
        member.stage() == Stage::checkpointed
            ? ProcessFiles(directory.footprints()).load<Footprint>(process).value_or(Footprint())
            : Footprint::measure(process, usage, {});
    for (const Footprint::OnGpu& gpu : footprint.gpus) uuids.insert(gpu.uuid);
    if (member.agent() != nullptr) {
      for (const auto& [uuid, bytes] : member.agent()->regions) uuids.insert(uuid);
    }
    listed.cuda_pids.push_back(member.pid());
    add_bytes(member, footprint.gpu_bytes(), listed);
  }
  for (const std::string& uuid : uuids) listed.devices.push_back(local_device_name(uuid));
}

/// Returns the members that rotate by themselves, which `listed` leaves out.
std::vector<ListedProcess> examine_family(const KeeperDirectory& directory,
                                          std::span<const GpuUsage> usage, ListedProcess& listed) {
  std::vector<Member> together;
  std::vector<ListedProcess> apart;
  for (Member& member :
       cuda_family(listed.pid, nullptr, Deadline::after(std::chrono::seconds(5)))) {
    if (member.pid() == listed.pid || member.agent() == nullptr || !member.agent()->rotates_alone) {
      together.push_back(std::move(member));
      continue;
    }
    apart.push_back({member.pid(), "", command_line_of(member.pid())});
    describe_family(directory, usage, {&member, 1}, apart.back());
  }
  describe_family(directory, usage, together, listed);
  return apart;
}

}  // namespace

std::vector<ListedProcess> list_processes() {
  const auto directory = KeeperDirectory::open(keeper_directory_setting());
  if (!directory) return {};
  const std::vector<Enrolled> roster = enrolled_processes(*directory);
  std::vector<GpuUsage> usage;
  if (!roster.empty()) failure_of([&] { usage = read_gpu_usage(); });  // Agents know most of it.

  std::vector<ListedProcess> all;
  std::set<pid_t> has_row;
  for (const Enrolled& process : roster) has_row.insert(process.pid);
  for (const auto& [pid, name] : roster) {
    ListedProcess listed{pid, name, command_line_of(pid)};
    std::vector<ListedProcess> apart;
    try {
      apart = examine_family(*directory, usage, listed);
    } catch (const Error& error) {
      if (error.code() == Errc::not_found) continue;
      if (error.code() == Errc::no_device) listed.state = ProcessState::running;
      log(error.what());
    }
    all.push_back(std::move(listed));
    for (ListedProcess& one : apart) {
      if (has_row.insert(one.pid).second) all.push_back(std::move(one));
    }
  }
  std::set<pid_t> descendants;
  for (const ListedProcess& listed : all) {
    for (const pid_t member : listed.cuda_pids) {
      if (member != listed.pid) descendants.insert(member);
    }
  }
  std::erase_if(all, [&](const ListedProcess& listed) {
    return listed.name.empty() && descendants.contains(listed.pid);
  });
  return all;
}

}  // namespace vramp::detail
