#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "device/backend.hpp"

namespace vramp::cli {
namespace {

using detail::AllocBenchReport, detail::human_bytes, detail::text;

Json alloc_bench_json(const Device& device, const AllocBenchReport& report) {
  Json pairs = Json::array();
  for (const auto& [allocator, random, trace, failure] : report.pairs) {
    pairs.push_back(
        failure.empty()
            ? Json{{"allocator", allocator}, {"random_seconds", random}, {"trace_seconds", trace}}
            : Json{{"allocator", allocator}, {"error", failure}});
  }
  return {{"device", device.name()},
          {"device_model", device.backend().identity().model},
          {"bytes", report.bytes},
          {"trace_divisor", report.trace_divisor},
          {"pairs", pairs},
          {"threads", report.threads},
          {"one_thread_pairs_per_second", report.one_thread_rate},
          {"all_threads_pairs_per_second", report.all_threads_rate},
          {"many_blocks", report.million},
          {"seconds_at_1000_blocks", report.seconds_at_a_thousand},
          {"seconds_over_1000_of_many_blocks", report.seconds_at_a_million},
          {"seconds_over_all_of_many_blocks", report.seconds_over_all_million},
          {"trace_peak_live_bytes", report.trace_peak_live},
          {"trace_peak_reserved_bytes", report.trace_peak_reserved},
          {"scattered_request_bytes", report.scattered_request},
          {"scattered_request_seconds", report.scattered_seconds},
          {"upload_bytes_per_second", report.upload_rate},
          {"download_bytes_per_second", report.download_rate},
          {"park_first_seconds", report.park.first},
          {"park_later_seconds", report.park.later},
          {"wake_first_seconds", report.wake.first},
          {"wake_later_seconds", report.wake.later}};
}

std::string nanoseconds(double seconds) { return text("{:.0f} ns", seconds * 1e9); }
std::string times(double value, double base) { return text("{:.1f}x", value / base); }

void print_pairs(const AllocBenchReport& report) {
  Table table("lrrrrl");
  table.add({"allocate and free", "random sizes", "", "training step"});
  const detail::PairTimes& ours = report.pairs.front();
  for (const auto& [allocator, random, trace, failure] : report.pairs) {
    if (failure.empty()) {
      table.add({allocator, nanoseconds(random), times(random, ours.random), nanoseconds(trace),
                 times(trace, ours.trace)});
    } else {
      table.add({allocator, "", "", "", "", "did not run: " + failure});
    }
  }
  table.print();
}

void print_the_rest(const AllocBenchReport& report) {
  Table table("lrl");
  const auto millions = [](double rate) { return text("{:.1f} M/s", rate / 1e6); };
  table.add({"1 thread", millions(report.one_thread_rate)});
  table.add({text("{} threads", report.threads), millions(report.all_threads_rate),
             times(report.all_threads_rate, report.one_thread_rate)});
  const auto add_blocks = [&](const std::string& label, double seconds) {
    table.add({label, nanoseconds(seconds), times(seconds, report.seconds_at_a_thousand)});
  };
  add_blocks("1000 live blocks", report.seconds_at_a_thousand);
  add_blocks(text("{} live, 1000 of them changing", report.million), report.seconds_at_a_million);
  add_blocks(text("{} live, all changing", report.million), report.seconds_over_all_million);
  table.add({"training step, peak live", human_bytes(report.trace_peak_live)});
  table.add({"training step, peak reserved", human_bytes(report.trace_peak_reserved),
             text("{:.3f} of that", static_cast<double>(report.trace_peak_reserved) /
                                        static_cast<double>(report.trace_peak_live))});
  table.add({text("{} from scattered memory", human_bytes(report.scattered_request)),
             human_seconds(report.scattered_seconds), "45% of a full limit, half freed"});
  const auto add_move = [&](const char* label, double seconds, double link) {
    const double rate = static_cast<double>(report.bytes) / seconds;
    table.add(
        {label, human_seconds(seconds),
         text("{}, {:.3f} of the link's {}", human_rate(rate), rate / link, human_rate(link))});
  };
  add_move("park, first", report.park.first, report.download_rate);
  add_move("park, later", report.park.later, report.download_rate);
  add_move("wake, first", report.wake.first, report.upload_rate);
  add_move("wake, later", report.wake.later, report.upload_rate);
  table.print();
}

}  // namespace

void bench_alloc(const std::string& device_name, detail::AllocBenchOptions options, Format format) {
  options.deadline = until_interrupted();
  Device& device = Device::open(device_name);
  const AllocBenchReport report = run_alloc_bench(device, options);
  if (format == Format::json) {
    print_json(alloc_bench_json(device, report));
    return;
  }
  print(text("{} on {} ({}){}; bytes verified\n\n", human_bytes(report.bytes), device.name(),
             device.backend().identity().model,
             report.trace_divisor > 1 ? text(", sizes divided by {}", report.trace_divisor) : ""));
  print_pairs(report);
  print("\n");
  print_the_rest(report);
}

}  // namespace vramp::cli
