#include <CLI/CLI.hpp>

#include <cstdio>

#include "base/resources.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "device/discovery.hpp"
#include "process/launch.hpp"
#include "process/roster.hpp"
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

bool is_pid(const std::string& word) {
  return word.size() < 10 && word.find_first_not_of("0123456789") == std::string::npos &&
         word.find_first_not_of('0') != std::string::npos;
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", detail::text("vramp {}", version()));
    app_.require_subcommand(0, 1);
    add_doctor_and_inspect();
    add_bundle_commands();
    add_run();
    add_process_commands();
    add_bench();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(set_program_aside(argc, argv), argv);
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

    add_reporting(app_, "ls", "List the resident bundles, shared objects and processes")
        ->callback([this] { list(format()); });

    command = add_reporting(app_, "drop", "Release a bundle or a shared object");
    command->add_option("NAME", load_.name, "Its name")->required();
    command->callback([this] { drop(load_.name, format()); });

    command = app_.add_subcommand("cat", "Write one tensor's raw bytes to stdout");
    command->add_option("NAME", load_.name, "The bundle")->required();
    command->add_option("TENSOR", tensor_, "The tensor")->required();
    command->callback([this] { cat(load_.name, tensor_); });
  }

  CLI::App* add_process_command(const char* name, const char* summary) {
    CLI::App* command = add_reporting(app_, name, summary);
    command
        ->add_option("PID", process_.process,
                     "A process, or its name; its descendants are included")
        ->required()
        ->check([](const std::string& word) {
          return is_pid(word) || detail::fault_in_process_name(word).empty()
                     ? ""
                     : word + " is neither a pid nor a name";
        });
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

  void add_run() {
    CLI::App* command =
        app_.add_subcommand("run", "Run a CUDA program so that it suspends quickly");
    command->add_option("--name", launch_.name, "A name that works wherever its pid does")
        ->check([](const std::string& name) { return detail::fault_in_process_name(name); });
    command->add_flag("--legacy-ipc", launch_.legacy_ipc,
                      "Leave its allocations to the driver, as legacy CUDA IPC needs");
    command->add_flag("--cufile", launch_.cufile, "Give it vramp's libcufile in place of NVIDIA's");
    command->add_option("COMMAND", command_word_, "The program and its arguments")->required();
    command->callback([this] { detail::become_program(launch_); });
  }

  void add_process_commands() {
    CLI::App* command =
        add_process_command("suspend", "Move a CUDA process's GPU memory to the host");
    command->add_option("--to", process_.folder, "Park it in this folder instead of in host memory")
        ->check([](const std::string& path) { return path.empty() ? "the path is empty" : ""; })
        ->type_name("DIR");
    command->add_flag("--keep-context", process_.keep_context,
                      "Leave its context on the GPU, which saves the driver's step");
    command->add_flag(
        "--keep-copy", process_.keep_copy,
        "Keep the copy after the resume, so that the next suspend copies only changes");
    add_time_option(*command, "--timeout", process_.timeout_seconds,
                    "How long its queued work may take; by default 30s");
    command->callback([this] { suspend(process_, format()); });

    command = add_process_command("resume", "Put a suspended process back on the GPU");
    add_time_option(*command, "--wait", process_.wait_seconds,
                    "How long to wait for room; by default not at all");
    command->callback([this] { resume(process_, format()); });

    add_process_command("state", "Whether a CUDA process is running or suspended")
        ->callback([this] { state(process_, format()); });
  }

  /// The program's arguments must reach it as they are, so the parser sees only the first.
  int set_program_aside(int argc, char** argv) {
    const std::vector<std::string> words(argv, argv + argc);
    if (words.size() < 2 || words[1] != "run") {
      detail::raise_descriptor_limit();  // A program would inherit it.
      return argc;
    }
    std::size_t first = 2;
    while (first < words.size() && words[first].starts_with('-')) {
      const std::string& option = words[first++];
      if (option == "--") break;
      const CLI::Option* known = app_.get_subcommand("run")->get_option_no_throw(option);
      if (known != nullptr && known->get_items_expected_max() > 0) ++first;
    }
    if (first >= words.size()) return argc;
    launch_.command.assign(words.begin() + static_cast<std::ptrdiff_t>(first), words.end());
    return static_cast<int>(first + 1);
  }

  void add_bench() {
    CLI::App* bench = app_.add_subcommand("bench", "Measure vramp against this machine's limits");
    bench->require_subcommand(1);
    add_bench_load(*bench);
    add_bench_alloc(*bench);
    add_bench_io(*bench);
    add_bench_suspend(*bench);
    add_bench_ipc(*bench);
  }

  void add_bench_ipc(CLI::App& bench) {
    CLI::App* command = add_reporting(bench, "ipc", "Channels and barriers between two processes");
    add_device_option(*command);
    command
        ->add_option("--messages", ipc_bench_.messages,
                     "For the memory's figure; the others scale with it. By default 1000000")
        ->check(CLI::Range(1, 100'000'000));
    command
        ->add_option("--python", ipc_bench_.python,
                     "One that has PyTorch and vramp; by default python3")
        ->type_name("PROGRAM");
    command->add_option("--peer", peers_, "A library with another transport to compare")
        ->type_name("LIBRARY");
    const CLI::Option* partner = command->add_flag("--partner")->group("");
    command->callback([this, partner] {
      ipc_bench_.peer_library = peers_;
      if (*partner) {
        serve_ipc_bench(Device::open(load_.device), ipc_bench_);
      } else {
        bench_ipc(load_.device, ipc_bench_, format());
      }
    });
  }

  void add_bench_io(CLI::App& bench) {
    CLI::App* command = add_reporting(bench, "io", "File I/O, against NVIDIA's libcufile");
    add_device_option(*command);
    command->add_option("--size", io_bench_.bytes, "Of the file; by default 4GiB, or what fits")
        ->transform(CLI::AsSizeValue(true).description(""))
        ->type_name("SIZE");
    command->add_option("--dir", scratch_, "Where temporary files go; by default /var/tmp");
    command->callback([this] {
      io_bench_.scratch = scratch_;
      bench_io(load_.device, io_bench_, format());
    });
  }

  void add_bench_suspend(CLI::App& bench) {
    CLI::App* command =
        add_reporting(bench, "suspend", "Suspending and resuming a PyTorch process");
    add_device_option(*command);
    command
        ->add_option("--size", suspend_bench_.bytes,
                     "Of its weights; by default 32GiB, or what fits")
        ->transform(CLI::AsSizeValue(true).description(""))
        ->type_name("SIZE");
    command
        ->add_option("--python", suspend_bench_.python, "One that has PyTorch; by default python3")
        ->type_name("PROGRAM");
    command->add_option("--runs", suspend_bench_.runs, "Of each of vramp's cycles; by default 3")
        ->check(CLI::Range(1, 1000));
    command->callback([this] { bench_suspend(load_.device, suspend_bench_, format()); });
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
      "Load models onto a GPU at the speed of the link, keep them there, and suspend and resume "
      "CUDA processes.",
      "vramp"};
  bool json_ = false;
  LoadArguments load_;
  std::string tensor_;
  std::string save_to_;
  std::string scratch_ = "/var/tmp";  // Unlike /tmp, it is on a disk.
  detail::LoadBenchOptions bench_;
  detail::LaunchOptions launch_;
  std::string command_word_;
  ProcessArguments process_;
  detail::IoBenchOptions io_bench_;
  detail::IpcBenchOptions ipc_bench_;
  detail::SuspendBenchOptions suspend_bench_;
  std::string peers_;
  detail::AllocBenchOptions alloc_bench_;
  int status_ = 0;
};

}  // namespace
}  // namespace vramp::cli

int main(int argc, char** argv) {
  using vramp::cli::complain;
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
