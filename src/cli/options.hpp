#pragma once

#include <CLI/CLI.hpp>

#include "cli/commands.hpp"
#include "device/discovery.hpp"

namespace vramp::cli {

inline constexpr const char* kPathHelp = "A safetensors file, an index, or a model folder";

/// What the groups of commands have in common.
class CommonOptions {
 protected:
  [[nodiscard]] Format format() const { return json_ ? Format::json : Format::text; }

  CLI::App* add_reporting(CLI::App& parent, const char* name, const char* summary) {
    CLI::App* command = parent.add_subcommand(name, summary);
    command->add_flag("--json", json_, "Report in JSON");
    return command;
  }

  static void add_device_option(
      CLI::App& command, std::string& device,
      const char* help = "auto (the default), cuda, cuda:N, a GPU's UUID, or host (also cpu)") {
    command.add_option("--device", device, help)->check([](const std::string& name) {
      return detail::is_device_name(name)
                 ? ""
                 : name + " is not auto, cuda, cuda:N, a GPU's UUID, or host";
    });
  }

  static CLI::Option* add_time_option(CLI::App& command, const char* name, double& seconds,
                                      const char* help) {
    const std::map<std::string, double> units{{"ms", 0.001}, {"s", 1}, {"m", 60}, {"h", 3600}};
    return command.add_option(name, seconds, help)
        ->transform(CLI::AsNumberWithUnit(units).description(""))
        ->check(CLI::Range(0.0, 1e9).description(""))
        ->type_name("TIME");
  }

  static CLI::Option* add_size_option(CLI::App& command, const char* name, std::uint64_t& bytes,
                                      const char* help) {
    return command.add_option(name, bytes, help)
        ->transform(CLI::AsSizeValue(true).description(""))
        ->type_name("SIZE");
  }

 private:
  bool json_ = false;
};

// The result keeps their arguments.
std::shared_ptr<void> add_bench_commands(CLI::App& app);
std::shared_ptr<void> add_room_commands(CLI::App& app);

}  // namespace vramp::cli
