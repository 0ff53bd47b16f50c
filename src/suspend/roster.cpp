#include "suspend/roster.hpp"

#include "base/fields.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "suspend/locks.hpp"
#include "suspend/process_files.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

std::optional<pid_t> named_in(const KeeperDirectory& directory, std::string_view name) {
  for (const Enrolled& process : enrolled_processes(directory)) {
    if (!name.empty() && process.name == name) return process.pid;
  }
  return std::nullopt;
}

}  // namespace

std::string fault_in_process_name(std::string_view name) {
  if (name.empty()) return "the name is empty";
  if (name.find_first_not_of("0123456789") == std::string_view::npos)
    return "a name that is all digits would be taken for a pid";
  if (name.front() == '-') return "a name that begins with - would be taken for an option";
  return is_utf8(name) ? "" : "the name is not UTF-8";
}

void require_free_name(const KeeperDirectory& directory, const std::string& name, pid_t wanted_by) {
  if (const auto holder = named_in(directory, name); holder && *holder != wanted_by) {
    throw Error(Errc::refused, name, text("process {} is already named {}", *holder, quote(name)),
                "Choose another name, or end that process.");
  }
}

void enroll(const ProcessHandle& process, const std::string& name) {
  const auto directory = KeeperDirectory::create(keeper_directory_setting());
  FileLocks locks(directory);
  locks.take_names();
  require_free_name(directory, name, process.pid());
  ProcessFiles(directory.roster()).save(process, Enrolment{name, true});
}

void enroll_while_suspended(const KeeperDirectory& directory, const ProcessHandle& process) {
  const ProcessFiles roster(directory.roster());
  if (!roster.load<Enrolment>(process)) roster.save(process, Enrolment{});
}

void unenroll_if_only_suspended(const KeeperDirectory& directory, const ProcessHandle& process) {
  const ProcessFiles roster(directory.roster());
  if (const auto entry = roster.load<Enrolment>(process); entry && !entry->for_life)
    roster.remove(process);
}

std::vector<Enrolled> enrolled_processes(const KeeperDirectory& directory) {
  const ProcessFiles roster(directory.roster());
  std::vector<Enrolled> all;
  for (const pid_t pid : roster.sweep()) {
    try {
      if (const auto entry = roster.load<Enrolment>(ProcessHandle(pid)))
        all.push_back({pid, entry->name});
    } catch (const Error& error) {
      if (error.code() != Errc::not_found && error.code() != std::errc::operation_not_permitted)
        throw;
    }
  }
  return all;
}

std::optional<pid_t> process_named(std::string_view name) {
  const auto directory = KeeperDirectory::open(keeper_directory_setting());
  return directory ? named_in(*directory, name) : std::nullopt;
}

}  // namespace vramp::detail
