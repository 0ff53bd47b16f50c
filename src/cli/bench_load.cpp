#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "device/backend.hpp"

namespace vramp::cli {
namespace {

using detail::LoadBenchReport, detail::text;

Json or_null(std::optional<double> value) { return value ? Json(*value) : Json(); }

Json load_bench_json(const Device& device, const LoadBenchReport& report) {
  return {{"device", device.name()},
          {"device_model", device.backend().identity().model},
          {"bytes", report.bytes},
          {"tensors", report.tensors},
          {"link_bytes_per_second", report.link_rate},
          {"warm_first_seconds", report.warm.first},
          {"warm_later_seconds", report.warm.later},
          {"resident_seconds", or_null(report.resident_seconds)},
          {"disk_bytes_per_second", or_null(report.disk_rate)},
          {"cold_seconds", or_null(report.cold_seconds)},
          {"attach_first_seconds", report.attach.first},
          {"attach_later_seconds", report.attach.later},
          {"host_memory_bytes", report.host_memory_bytes},
          {"seconds_for_10k_tensors", report.seconds_for_10k_tensors},
          {"seconds_for_100k_tensors", report.seconds_for_100k_tensors}};
}

void print_load_bench(const Device& device, const LoadBenchReport& report) {
  print(text("{} in {} onto {} ({}); bytes verified\n\n", detail::human_bytes(report.bytes),
             detail::count_of(report.tensors, "tensor"), device.name(),
             device.backend().identity().model));
  Table table("lrrl");
  const auto add_load = [&](const char* label, double seconds, double limit, const char* of) {
    const double rate = static_cast<double>(report.bytes) / seconds;
    table.add({label, human_seconds(seconds), human_rate(rate),
               text("{:.2f} of the {}", rate / limit, of)});
  };
  table.add({"the link (pinned copy)", "", human_rate(report.link_rate)});
  add_load("page cache, first call", report.warm.first, report.link_rate, "link");
  add_load("page cache, later calls", report.warm.later, report.link_rate, "link");
  if (report.resident_seconds) {
    add_load("page cache, into the keeper", *report.resident_seconds, report.link_rate, "link");
  }
  if (report.disk_rate && report.cold_seconds) {
    table.add({"the disk (O_DIRECT)", "", human_rate(*report.disk_rate)});
    add_load("cold cache", *report.cold_seconds, *report.disk_rate, "disk");
  } else {
    table.add({"cold cache", "", "", "not measured: this file system has no disk or no O_DIRECT"});
  }
  table.add({"attach, first call", human_seconds(report.attach.first)});
  table.add({"attach, later calls", human_seconds(report.attach.later)});
  table.add({"10,000 tiny tensors", human_seconds(report.seconds_for_10k_tensors)});
  table.add(
      {"100,000 tiny tensors", human_seconds(report.seconds_for_100k_tensors), "",
       text("{:.1f}x the time", report.seconds_for_100k_tensors / report.seconds_for_10k_tensors)});
  table.add({"host memory at the peak", detail::human_bytes(report.host_memory_bytes)});
  table.print();
}

}  // namespace

void bench_load(const std::string& device_name, detail::LoadBenchOptions options, Format format) {
  options.deadline = until_interrupted();
  Device& device = Device::open(device_name);
  const LoadBenchReport report = run_load_bench(device, options);
  if (format == Format::json) {
    print_json(load_bench_json(device, report));
  } else {
    print_load_bench(device, report);
  }
}

}  // namespace vramp::cli
