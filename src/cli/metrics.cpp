#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/occupancy.hpp"
#include "cli/terminal.hpp"

namespace vramp::cli {
namespace {

using detail::text;

std::string label(const char* key, std::string_view value) {
  std::string escaped;
  for (const char byte : detail::printable(value)) {
    if (byte == '\\' || byte == '"') escaped += '\\';
    escaped += byte;
  }
  return text("{}=\"{}\"", key, escaped);
}

/// By their labels, since Prometheus refuses two samples with the same.
using Samples = std::map<std::string, std::int64_t>;

void print_family(std::string_view name, std::string_view help, const Samples& samples) {
  print(text("# HELP vramp_{0} {1}\n# TYPE vramp_{0} {2}\n", name, help,
             name.ends_with("_total") ? "counter" : "gauge"));
  for (const auto& [labels, value] : samples)
    print(text("vramp_{}{} {}\n", name, labels.empty() ? "" : '{' + labels + '}', value));
}

void print_histogram(std::string_view name, std::string_view help, const detail::Histogram& all) {
  print(text("# HELP vramp_{0} {1}\n# TYPE vramp_{0} histogram\n", name, help));
  std::uint64_t count = 0;
  auto next = all.counts.begin();
  for (const std::int64_t bound : detail::Histogram::kBoundsMs) {
    for (; next != all.counts.end() && next->first <= bound; ++next) count += next->second;
    print(text("vramp_{}_bucket{{le=\"{}\"}} {}\n", name,
               bound == INT64_MAX ? "+Inf" : text("{}", static_cast<double>(bound) / 1000), count));
  }
  print(text("vramp_{0}_sum {1:.3f}\nvramp_{0}_count {2}\n", name,
             static_cast<double>(all.sum_ms) / 1000, count));
}

}  // namespace

void metrics() {
  const Occupancy occupancy = Occupancy::read(until_interrupted());
  if (!occupancy.budget_trouble.empty()) complain(occupancy.budget_trouble);
  std::map<std::string_view, Samples> bytes;
  for (const Occupancy::Place& place : occupancy.places) {
    const std::string device = label("device", place.uuid);
    bytes["used"][device] = place.used;
    if (place.total > 0) bytes["total"][device] = place.total;
    if (place.total > 0) bytes["free"][device] = place.free;
    if (place.budget) bytes["budget"][device] = *place.budget;
    for (const Occupancy::Holder& holder : place.holders) {
      bytes["held"][text("{},{},{},pid=\"{}\",{}", device, label("kind", holder.kind),
                         label("name", holder.name), holder.pid, label("state", holder.state))] +=
          holder.bytes;
    }
  }
  Samples copied;
  for (const detail::TenantView& one : occupancy.off_the_gpu) {
    const std::string process = text("{},pid=\"{}\"", label("name", one.name), one.pid);
    for (const auto& [where, count] :
         {std::pair{"host", one.host_bytes},
          {"disk", one.disk_bytes},
          {"files", static_cast<std::int64_t>(one.savings.file_bytes)},
          {"zeros", static_cast<std::int64_t>(one.savings.zero_bytes)}})
      bytes["parked"][process + ',' + label("where", where)] += count;
    if (!one.savings.why_copied.empty())
      copied[process + ',' + label("reason", one.savings.why_copied)] = 1;
  }
  Samples decisions;
  for (const char* kind : {"grant", "refuse", "resume", "suspend_idle", "suspend_for_room",
                           "preempt", "park", "spill"})
    decisions[label("decision", kind)] = 0;
  for (const auto& [kind, count] : occupancy.overview.decisions)
    decisions[label("decision", kind)] = static_cast<std::int64_t>(count);

  print_family("keeper_up", "Whether a keeper is running.", {{"", occupancy.has_keeper ? 1 : 0}});
  print_family("total_bytes", "The memory of a GPU or of the host.", bytes["total"]);
  print_family("free_bytes", "What nobody has of that.", bytes["free"]);
  print_family("used_bytes", "What counts against vramp's budget.", bytes["used"]);
  print_family("budget_bytes", "What vramp may use; on the host, for suspended processes only.",
               bytes["budget"]);
  print_family("held_bytes", "What a process, a bundle or a shared object has.", bytes["held"]);
  print_family("parked_bytes", "Where a process's GPU memory is while it is off the GPU.",
               bytes["parked"]);
  print_family("weights_copied", "Why a process's weights were not left in their files.", copied);
  print_family("waiting_requests", "Allocations, loads and resumes that wait for room.",
               {{"", static_cast<std::int64_t>(occupancy.overview.waiting)}});
  print_family("decisions_total", "The keeper's decisions since it started.", decisions);
  print_histogram("wait_seconds",
                  "From a request for room to its grant, without allocations that fit at once.",
                  occupancy.overview.waits);
  print_histogram("wake_seconds", "From a call in a sleeping process until that runs.",
                  occupancy.overview.wakes);
  print(
      text("# HELP vramp_waited_seconds_total Time that granted requests have waited.\n# TYPE "
           "vramp_waited_seconds_total counter\nvramp_waited_seconds_total {:.3f}\n",
           static_cast<double>(occupancy.overview.waits.sum_ms) / 1000));
}

}  // namespace vramp::cli
