#include <CLI/CLI.hpp>

#include <cstdio>

#include "base/resources.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "device/discovery.hpp"
#include "vramp/error.hpp"
#include "vramp/version.hpp"

namespace vramp::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;
constexpr const char* kPathHelp = "A safetensors file, an index, or a model folder";

void complain(const std::string& message) {
  std::fputs(detail::text("vramp: {}\n", message).c_str(), stderr);
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", detail::text("vramp {}", version()));
    app_.require_subcommand(0, 1);
    add_doctor_and_inspect();
    add_bundle_commands();
    add_process_commands();
    add_bench();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      complain(detail::printable(error.what()) +
               "\nRun `vramp --help`, or `vramp COMMAND --help`.");
      return kWrongUsage;
    }
    if (!app_.get_subcommands().empty()) return status_;
    std::fputs(app_.help().c_str(), stderr);
    return kWrongUsage;
  }

 private:
  [[nodiscard]] Format format() const { return json_ ? Format::json : Format::text; }

  CLI::App* add_reporting(CLI::App& parent, const char* name, const char* summary) {
    CLI::App* command = parent.add_subcommand(name, summary);
    command->add_flag("--json", json_, "Report in JSON");
    return command;
  }

  void add_device_option(CLI::App& command) {
    command
        .add_option("--device", load_.device,
                    "auto (the default), cuda, cuda:N, a GPU's UUID, or host")
        ->check([](const std::string& name) {
          return detail::is_device_name(name)
                     ? ""
                     : name + " is not auto, cuda, cuda:N, a GPU's UUID, or host";
        });
  }

  void add_doctor_and_inspect() {
    add_reporting(app_, "doctor", "What works on this machine, what does not, and the fix")
        ->callback([this] { status_ = doctor(format()) ? 0 : kFailed; });

    CLI::App* command =
        add_reporting(app_, "inspect", "A model's tensors, types, sizes and metadata");
    command->add_option("PATH", load_.path, kPathHelp)->required();
    command->callback([this] { inspect(load_.path, format()); });
  }

  void add_bundle_commands() {
    CLI::App* command = add_reporting(app_, "load", "Put a model on a device and keep it there");
    command->add_option("PATH", load_.path, kPathHelp)->required();
    command
        ->add_option("--name", load_.name, "The bundle's name; by default, the file's or folder's")
        ->check([](const std::string& name) { return name.empty() ? "the name is empty" : ""; });
    add_device_option(*command);
    command->callback([this] { load(load_, format()); });

    add_reporting(app_, "ls", "List the resident bundles")->callback([this] { list(format()); });

    command = add_reporting(app_, "drop", "Release a bundle");
    command->add_option("NAME", load_.name, "The bundle")->required();
    command->callback([this] { drop(load_.name, format()); });

    command = app_.add_subcommand("cat", "Write one tensor's raw bytes to stdout");
    command->add_option("NAME", load_.name, "The bundle")->required();
    command->add_option("TENSOR", tensor_, "The tensor")->required();
    command->callback([this] { cat(load_.name, tensor_); });
  }

  CLI::App* add_process_command(const char* name, const char* summary) {
    CLI::App* command = add_reporting(app_, name, summary);
    command->add_option("PID", pid_, "A process; its descendants are included")
        ->required()
        ->check(CLI::PositiveNumber.description(""));
    return command;
  }

  static void add_time_option(CLI::App& command, const char* name, double& seconds,
                              const char* help) {
    const std::map<std::string, double> units{{"ms", 0.001}, {"s", 1}, {"m", 60}, {"h", 3600}};
    command.add_option(name, seconds, help)
        ->transform(CLI::AsNumberWithUnit(units).description(""))
        ->check(CLI::Range(0.0, 1e9).description(""))
        ->type_name("TIME");
  }

  void add_process_commands() {
    CLI::App* command =
        add_process_command("suspend", "Move a CUDA process's GPU memory to the host");
    add_time_option(*command, "--timeout", timeout_,
                    "How long its queued work may take; by default 30s");
    command->callback([this] { suspend(pid_, timeout_, format()); });

    command = add_process_command("resume", "Put a suspended process back on the GPU");
    add_time_option(*command, "--wait", wait_, "How long to wait for room; by default not at all");
    command->callback([this] { resume(pid_, wait_, format()); });

    add_process_command("state", "Whether a CUDA process is running or suspended")
        ->callback([this] { state(pid_, format()); });
  }

  void add_bench() {
    CLI::App* bench = app_.add_subcommand("bench", "Measure vramp against this machine's limits");
    bench->require_subcommand(1);
    add_bench_load(*bench);
    add_bench_alloc(*bench);
  }

  void add_bench_alloc(CLI::App& bench) {
    CLI::App* command = add_reporting(bench, "alloc", "The memory manager");
    add_device_option(*command);
    command
        ->add_option("--size", alloc_bench_.bytes,
                     "Of the memory that it parks; by default 16GiB, or what fits")
        ->transform(CLI::AsSizeValue(true).description(""))
        ->type_name("SIZE");
    command->add_option("--peers", peers_, "A library of other allocators to compare")
        ->type_name("LIBRARY");
    command->callback([this] {
      alloc_bench_.peers = peers_;
      bench_alloc(load_.device, alloc_bench_, format());
    });
  }

  void add_bench_load(CLI::App& bench) {
    CLI::App* command = add_reporting(bench, "load", "Loading and attaching");
    CLI::Option* path = command->add_option(
        "PATH", load_.path, "A model; by default, a generated one shaped like Llama 3");
    add_device_option(*command);
    command
        ->add_option("--size", bench_.bytes,
                     "Of the generated model; by default 16GB, or what fits")
        ->transform(CLI::AsSizeValue(true).description(""))
        ->type_name("SIZE")
        ->excludes(path);
    command
        ->add_option("--save", save_to_, "Write the generated model to this folder, and leave it")
        ->excludes(path);
    command->add_option("--dir", scratch_, "Where temporary files go; by default /var/tmp");
    command->add_option("--runs", bench_.runs, "Calls timed after the first; by default 5")
        ->check(CLI::Range(1, 1000));
    command->callback([this] {
      bench_.model = load_.path;
      bench_.save_to = save_to_;
      bench_.scratch = scratch_;
      bench_load(load_.device, bench_, format());
    });
  }

  CLI::App app_{
      "Load models onto a GPU at the speed of the link, keep them there, and attach from any "
      "process.",
      "vramp"};
  bool json_ = false;
  LoadArguments load_;
  std::string tensor_;
  std::string save_to_;
  std::string scratch_ = "/var/tmp";  // Unlike /tmp, it is on a disk.
  detail::LoadBenchOptions bench_;
  pid_t pid_ = 0;
  double timeout_ = 30;
  double wait_ = 0;
  std::string peers_;
  detail::AllocBenchOptions alloc_bench_;
  int status_ = 0;
};

}  // namespace
}  // namespace vramp::cli

int main(int argc, char** argv) {
  using vramp::cli::complain;
  vramp::detail::raise_descriptor_limit();
  try {
    return vramp::cli::CommandLine().run(argc, argv);
  } catch (const vramp::Error& error) {
    complain(error.what());
  } catch (const std::bad_alloc&) {
    complain("out of host memory.");
  } catch (const std::exception& error) {
    complain(vramp::detail::printable(error.what()));
  }
  return vramp::cli::kFailed;
}
