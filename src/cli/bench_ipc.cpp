#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "device/backend.hpp"

namespace vramp::cli {
namespace {

using detail::IpcBenchReport, detail::Latency, detail::LatencyGroup, detail::text;

Json ipc_bench_json(const Device& device, const IpcBenchReport& report) {
  Json figures = Json::array();
  for (const LatencyGroup& group : report.groups) {
    for (const Latency& row : group.rows) {
      figures.push_back({{"group", group.name},
                         {"name", row.name},
                         {"p50_seconds", row.p50},
                         {"p999_seconds", row.p999},
                         {"maximum_seconds", row.maximum}});
    }
  }
  return {{"device", device.name()},
          {"device_model", device.backend().identity().model},
          {"figures", figures},
          {"messages", report.messages},
          {"host_growth_bytes", report.host_growth},
          {"device_growth_bytes", report.device_growth}};
}

void print_ipc_bench(const Device& device, const IpcBenchReport& report) {
  print(text("Two processes on {} ({}); bytes verified\n\n", device.name(),
             device.backend().identity().model));
  Table table("lrrrr");
  table.add({"Microseconds", "p50", "p99.9", "maximum", "p50's ratio"});
  const auto shown = [](double seconds) { return text("{:.2f}", seconds * 1e6); };
  for (const LatencyGroup& group : report.groups) {
    table.add({group.name, "", "", "", ""});
    for (const Latency& row : group.rows) {
      table.add({"  " + row.name, shown(row.p50), shown(row.p999), shown(row.maximum),
                 text("{:.2f}", row.p50 / group.rows[0].p50)});
    }
  }
  table.print();
  print(text("\nOver {} messages, host memory grew by {} bytes and the GPU's by {}.\n",
             report.messages, report.host_growth, report.device_growth));
}

}  // namespace

void bench_ipc(const std::string& device_name, detail::IpcBenchOptions options, Format format) {
  options.deadline = until_interrupted();
  Device& device = Device::open(device_name);
  const IpcBenchReport report = run_ipc_bench(device, options);
  if (format == Format::json) {
    print_json(ipc_bench_json(device, report));
  } else {
    print_ipc_bench(device, report);
  }
  if (!report.pythons_trouble.empty())
    std::fputs(
        text("vramp: there are no figures for PyTorch: {}\n", report.pythons_trouble).c_str(),
        stderr);
}

}  // namespace vramp::cli
