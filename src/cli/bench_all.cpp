#include <nlohmann/json.hpp>

#include "base/child.hpp"
#include "base/text.hpp"
#include "bench/tools.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "vramp/error.hpp"

namespace vramp::cli {

void bench_all(const std::string& device_name, std::uint64_t bytes, Format format) {
  const Deadline deadline = until_interrupted();
  const Device& device = Device::open(device_name);
  Json all = Json::object();
  std::string failed;
  // Each in a process of its own, since first calls are among the figures.
  for (const std::string name : {"load", "io", "alloc", "suspend", "ipc"}) {
    if ((name == "io" || name == "suspend") && device.kind() == DeviceKind::host) continue;
    std::vector<std::string> command{detail::this_command(), "bench", name, "--device",
                                     device.name()};
    if (bytes > 0 && name != "ipc") command.push_back(detail::text("--size={}", bytes));
    if (format == Format::json) command.emplace_back("--json");
    try {
      const std::string report = detail::Child(command).finish(deadline);
      if (format == Format::json) {
        all[name] = Json::parse(report);
      } else {
        print(detail::text("== vramp bench {}\n{}\n", name, report));
      }
    } catch (const Error& error) {
      if (error.code() == Errc::interrupted) throw;
      all[name] = nullptr;
      failed += (failed.empty() ? "" : ", ") + name;
    }
  }
  if (format == Format::json) print_json(all);
  if (!failed.empty())
    throw Error(Errc::refused, failed, detail::text("these benchmarks failed: {}", failed));
}

}  // namespace vramp::cli
