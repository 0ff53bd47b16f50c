#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "bench/tools.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "vramp/suspension.hpp"

namespace vramp::cli {
namespace {

using detail::text;

std::chrono::milliseconds in_milliseconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

template <class Move>
bool report_move(pid_t pid, const char* done, ProcessState state, Format format, Move move) {
  SuspensionReport report;
  const double seconds = detail::seconds_for([&] { report = move(); });
  if (format == Format::json) {
    print_json({{"pid", pid},
                {"pids", report.pids},
                {"state", to_string(state)},
                {"changed", report.changed},
                {"bytes", report.bytes},
                {"seconds", seconds}});
  } else if (report.changed) {
    print(text("{}: {} in {} ({}{})\n", pid, done, human_seconds(seconds),
               detail::human_bytes(report.bytes),
               report.pids.size() > 1 ? text(", {} processes", report.pids.size()) : ""));
  } else {
    print(text("{}: already {}\n", pid, to_string(state)));
  }
  return report.changed;
}

}  // namespace

void suspend(pid_t pid, double timeout_seconds, Format format) {
  const auto move = [&] {
    return vramp::suspend(pid, {in_milliseconds(timeout_seconds), until_interrupted()});
  };
  if (!report_move(pid, "suspended", ProcessState::checkpointed, format, move)) return;
  std::fputs(
      "vramp: this took the driver's own path, which is slow, and cannot see memory that was\n"
      "imported from another process by other means. A process with such memory cannot resume.\n",
      stderr);
}

void resume(pid_t pid, double wait_seconds, Format format) {
  report_move(pid, "resumed", ProcessState::running, format, [&] {
    return vramp::resume(pid, {in_milliseconds(wait_seconds), until_interrupted()});
  });
}

void state(pid_t pid, Format format) {
  const std::string name = to_string(process_state(pid));
  if (format == Format::json) {
    print_json({{"pid", pid}, {"state", name}});
  } else {
    print(name + '\n');
  }
}

}  // namespace vramp::cli
