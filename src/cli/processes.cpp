#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "bench/tools.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "saving/supervisor.hpp"
#include "suspend/roster.hpp"
#include "transfer/source_file.hpp"
#include "vramp/suspension.hpp"

namespace vramp::cli {
namespace {

using detail::text;

template <class Move>
void report_move(const std::string& process, const char* done, Format format, Move move) {
  const pid_t pid = pid_of(process);
  SuspensionReport report;
  const double seconds = detail::seconds_for([&] { report = move(pid); });
  if (format == Format::json) {
    print_json({{"pid", pid},
                {"pids", report.pids},
                {"state", to_string(report.state)},
                {"changed", report.changed},
                {"bytes", report.bytes},
                {"copied_bytes", report.copied_bytes},
                {"driver_bytes", report.driver_bytes},
                {"notes", report.notes},
                {"seconds", seconds}});
  } else if (report.changed) {
    print(text("{}: {} in {} ({}{})\n", detail::printable(process), done, human_seconds(seconds),
               detail::human_bytes(report.bytes),
               report.pids.size() > 1 ? text(", {} processes", report.pids.size()) : ""));
  } else {
    print(text("{}: already {}\n", detail::printable(process), to_string(report.state)));
  }
  for (const std::string& note : report.notes)
    std::fputs(text("vramp: {}.\n", detail::printable(note)).c_str(), stderr);
}

}  // namespace

std::chrono::milliseconds in_milliseconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

pid_t pid_of(const std::string& word) {
  return detail::fault_in_process_name(word).empty() ? find_process(word) : std::stoi(word);
}

void run_program(detail::LaunchOptions launch, const ProcessArguments& suspension,
                 std::optional<double> idle_seconds) {
  detail::RunSettings& rotation = launch.rotation;
  if (idle_seconds) rotation.idle_ms = in_milliseconds(*idle_seconds).count();
  rotation.timeout_ms = in_milliseconds(suspension.timeout_seconds).count();
  rotation.folder = detail::existing_folder(suspension.folder);
  rotation.keep_context = suspension.keep_context;
  rotation.keep_copy = suspension.keep_copy;
  if (suspension.savable) detail::run_savable(launch);
  detail::become_program(launch);
}

void suspend(const ProcessArguments& arguments, Format format) {
  report_move(arguments.process, arguments.keep_context ? "parked" : "suspended", format,
              [&](pid_t pid) {
                return vramp::suspend(
                    pid, {in_milliseconds(arguments.timeout_seconds), arguments.folder,
                          arguments.keep_context, arguments.keep_copy, until_interrupted()});
              });
}

void resume(const ProcessArguments& arguments, Format format) {
  report_move(arguments.process, "resumed", format, [&](pid_t pid) {
    return vramp::resume(pid, {in_milliseconds(arguments.wait_seconds), until_interrupted()});
  });
}

void state(const ProcessArguments& arguments, Format format) {
  const pid_t pid = pid_of(arguments.process);
  const std::string name = to_string(process_state(pid));
  if (format == Format::json) {
    print_json({{"pid", pid}, {"state", name}});
  } else {
    print(name + '\n');
  }
}

}  // namespace vramp::cli
