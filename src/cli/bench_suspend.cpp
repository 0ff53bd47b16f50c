#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "device/backend.hpp"

namespace vramp::cli {
namespace {

using detail::Cycle, detail::SuspendBenchReport, detail::text;

Json cycle_json(const Cycle& cycle) {
  return {{"suspend_seconds", cycle.suspend}, {"resume_seconds", cycle.resume}};
}

Json suspend_bench_json(const Device& device, const SuspendBenchReport& report) {
  Json passes = Json::array();
  for (const auto& [batch, tokens, plain, preloaded] : report.forward_passes) {
    passes.push_back({{"batch", batch},
                      {"tokens", tokens},
                      {"plain_seconds", plain},
                      {"under_run_seconds", preloaded}});
  }
  return {{"device", device.name()},
          {"device_model", device.backend().identity().model},
          {"bytes", report.weight_bytes},
          {"copied_bytes", report.copied_bytes},
          {"link_bytes_per_second", report.link_rate},
          {"driver_first", cycle_json(report.driver_first)},
          {"driver_again", cycle_json(report.driver_again)},
          {"first", cycle_json(report.first)},
          {"again", cycle_json(report.again)},
          {"keep_copy", cycle_json(report.keeping_copy)},
          {"keep_context", cycle_json(report.keeping_context)},
          {"forward_passes", passes},
          {"launch_seconds", report.launch_seconds},
          {"added_launch_seconds", report.added_launch_seconds}};
}

void print_cycles(const SuspendBenchReport& report) {
  Table table("lrrrr");
  table.add({"", "suspend", "", "resume", ""});
  const auto add = [&](const char* label, const Cycle& cycle, const Cycle* driver) {
    const auto gain = [&](double Cycle::* step) {
      return driver != nullptr ? text("{:.1f}x", driver->*step / cycle.*step) : "";
    };
    table.add({label, human_seconds(cycle.suspend), gain(&Cycle::suspend),
               human_seconds(cycle.resume), gain(&Cycle::resume)});
  };
  add("the driver, first", report.driver_first, nullptr);
  add("the driver, again", report.driver_again, nullptr);
  add("vramp, first", report.first, &report.driver_first);
  add("vramp, again", report.again, &report.driver_again);
  add("again, --keep-copy", report.keeping_copy, &report.driver_again);
  add("again, --keep-context", report.keeping_context, &report.driver_again);
  table.print();
  const double rate = static_cast<double>(report.copied_bytes) / report.keeping_context.resume;
  print(text("\nThat last resume is {}, {:.2f} of the link's {}.\n\n", human_rate(rate),
             rate / report.link_rate, human_rate(report.link_rate)));
}

void print_costs(const SuspendBenchReport& report) {
  Table table("lrr");
  table.add({"", "plain", "under vramp run"});
  for (const auto& [batch, tokens, plain, preloaded] : report.forward_passes) {
    table.add({text("forward pass, {} x {} tokens", batch, tokens), human_seconds(plain),
               text("{:+.2f}%", 100 * ((preloaded / plain) - 1))});
  }
  table.add({"a launch from Python", text("{:.0f} ns", 1e9 * report.launch_seconds),
             text("{:+.0f} ns", 1e9 * report.added_launch_seconds)});
  table.print();
}

}  // namespace

void bench_suspend(const std::string& device_name, detail::SuspendBenchOptions options,
                   Format format) {
  options.deadline = until_interrupted();
  Device& device = Device::open(device_name);
  const SuspendBenchReport report = run_suspend_bench(device, options);
  if (format == Format::json) {
    print_json(suspend_bench_json(device, report));
    return;
  }
  print(text("PyTorch with {} of weights and a graph on {} ({}); bytes verified\n\n",
             detail::human_bytes(report.weight_bytes), device.name(),
             device.backend().identity().model));
  print_cycles(report);
  print_costs(report);
}

}  // namespace vramp::cli
