#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "device/backend.hpp"

namespace vramp::cli {
namespace {

using detail::IoBenchReport, detail::IoFigure, detail::text;

Json io_bench_json(const Device& device, const IoBenchReport& report) {
  Json figures = Json::array();
  for (const IoFigure& figure : report.figures) {
    figures.push_back({{"name", figure.name},
                       {"unit", figure.unit == IoFigure::Unit::bytes ? "bytes_per_second"
                                                                     : "operations_per_second"},
                       {"vramp", figure.vramp},
                       {"nvidia", figure.nvidia ? Json(*figure.nvidia) : Json()},
                       {"limit", figure.limit ? Json(*figure.limit) : Json()}});
  }
  return {{"device", device.name()},
          {"device_model", device.backend().identity().model},
          {"bytes", report.bytes},
          {"figures", figures}};
}

void print_io_bench(const Device& device, const IoBenchReport& report) {
  print(text("A file of {} and {} ({}); bytes verified\n\n", detail::human_bytes(report.bytes),
             device.name(), device.backend().identity().model));
  Table table("lrrrl");
  table.add({"", "vramp", "NVIDIA's", "", ""});
  for (const IoFigure& figure : report.figures) {
    const auto shown = [&](double rate) {
      return figure.unit == IoFigure::Unit::bytes ? human_rate(rate) : text("{:.0f}/s", rate);
    };
    table.add({figure.name, shown(figure.vramp), figure.nvidia ? shown(*figure.nvidia) : "",
               figure.nvidia ? text("{:.2f}x", figure.vramp / *figure.nvidia) : "",
               figure.limit ? text("{:.2f} of the {}'s {}", figure.vramp / *figure.limit,
                                   figure.limit_name, shown(*figure.limit))
                            : ""});
  }
  table.print();
}

}  // namespace

void bench_io(const std::string& device_name, detail::IoBenchOptions options, Format format) {
  options.deadline = until_interrupted();
  Device& device = Device::open(device_name);
  const IoBenchReport report = run_io_bench(device, options);
  if (format == Format::json) {
    print_json(io_bench_json(device, report));
  } else {
    print_io_bench(device, report);
  }
  if (!report.nvidias_trouble.empty())
    std::fputs(text("vramp: NVIDIA's library failed at some settings: {}\n", report.nvidias_trouble)
                   .c_str(),
               stderr);
}

}  // namespace vramp::cli
