#include <CLI/CLI.hpp>

#include <cmath>
#include <csignal>
#include <cstdio>

#include "base/failure.hpp"
#include "base/resources.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/completion.hpp"
#include "cli/help.hpp"
#include "cli/options.hpp"
#include "cli/terminal.hpp"
#include "model/conversion.hpp"
#include "protocol/connection.hpp"
#include "suspend/launch.hpp"
#include "suspend/roster.hpp"
#include "vramp/error.hpp"
#include "vramp/version.hpp"

namespace vramp::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

bool is_pid(const std::string& word) {
  return word.size() < 10 && word.find_first_not_of("0123456789") == std::string::npos &&
         word.find_first_not_of('0') != std::string::npos;
}

class CommandLine : CommonOptions {
 public:
  CommandLine() {
    app_.set_version_flag("--version", detail::text("vramp {}", version()));
    app_.require_subcommand(0, 1);
    add_doctor_and_inspect();
    add_bundle_commands();
    add_run();
    add_process_commands();
    add_image_commands();
    room_ = add_room_commands(app_);
    bench_ = add_bench_commands(app_);
    add_completion_command(app_);
    add_help_command(app_);
  }

  int run(int argc, char** argv) {
    if (argc > 1 && std::string_view(argv[1]) == "__complete")
      return complete(app_, std::vector<std::string>(argv + 2, argv + argc)) ? 0 : kFailed;
    detail::announce_long_waits();
    try {
      app_.parse(set_program_aside(argc, argv), argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      const std::string unknown = fault_in_command(app_, {argv + 1, argv + argc});
      complain(detail::printable(unknown.empty() ? error.what() : unknown) +
               "\nRun `vramp --help`, or `vramp COMMAND --help`.");
      return kWrongUsage;
    }
    if (!app_.get_subcommands().empty()) return status_;
    std::fputs(app_.help().c_str(), stderr);
    return kWrongUsage;
  }

 private:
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
    command
        ->add_option("PATH", load_.path,
                     "A safetensors file, an index, a folder, a URL, or a cached Hub id")
        ->required();
    command
        ->add_option("--dtype", load_.reading.dtype,
                     "Convert the weights to bfloat16, float16 or float32")
        ->check([](const std::string& name) -> std::string {
          const bool is_known = !detail::failure_of([&] { detail::parse_conversion_type(name); });
          return is_known ? "" : name + " is not bfloat16, float16 or float32";
        });
    command->add_option("--variant", load_.reading.variant,
                        "Take the files of this variant, as in model.fp16.safetensors");
    command->add_option("--revision", load_.revision, "A Hub id's branch, tag or commit");
    command->add_flag("--remember", load_.remember, "Bring the name back, parked, after a reboot");
    command
        ->add_option("--name", load_.name, "The bundle's name; by default, the file's or folder's")
        ->check([](const std::string& name) { return name.empty() ? "the name is empty" : ""; });
    add_device_option(*command, load_.device);
    command->callback([this] { load(load_, format()); });

    add_reporting(app_, "ls", "List the resident bundles, shared objects and processes")
        ->callback([this] { list(format()); });

    command = add_reporting(app_, "drop", "Release a bundle or a shared object");
    CLI::Option* name = command->add_option("NAME", load_.name, "Its name");
    const CLI::Option* all = command->add_flag("--all")
                                 ->description("Release all bundles, and no shared object")
                                 ->excludes(name);
    command->callback([this, name, all] {
      if (!*name && !*all) throw CLI::RequiredError("NAME");
      *all ? drop_all(format()) : drop(load_.name, format());
    });

    command = add_reporting(app_, "park", "Take a bundle off its device, and keep its name");
    command->add_option("NAME", load_.name, "The bundle")->required();
    command->callback([this] { park(load_.name, format()); });

    command = add_reporting(app_, "wake", "Put a parked bundle back");
    command->add_option("NAME", load_.name, "The bundle")->required();
    command->callback([this] { wake(load_.name, format()); });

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

  void add_suspension_options(CLI::App& command) {
    command.add_option("--to", process_.folder, "Park it in this folder instead of in host memory")
        ->check([](const std::string& path) { return path.empty() ? "the path is empty" : ""; })
        ->type_name("DIR");
    command.add_flag("--keep-context", process_.keep_context,
                     "Leave its context on the GPU, which saves the driver's step");
    command.add_flag(
        "--keep-copy", process_.keep_copy,
        "Keep the copy after the resume, so that the next suspend copies only changes");
    add_time_option(command, "--timeout", process_.timeout_seconds,
                    "How long its queued work may take; by default 30s");
  }

  void add_run() {
    CLI::App* command =
        app_.add_subcommand("run", "Run a CUDA program so that it suspends quickly");
    command->add_option("--name", launch_.name, "A name that works wherever its pid does")
        ->take_last()  // `restore --or-start` adds one.
        ->check([](const std::string& name) { return detail::fault_in_process_name(name); });
    command->add_flag(
        "--legacy-ipc", launch_.legacy_ipc,
        "Leave its allocations to the driver, for CUDA IPC with programs outside vramp run");
    command->add_flag("--cufile", launch_.cufile, "Give it vramp's libcufile in place of NVIDIA's");
    command->add_flag("--trust-files", launch_.trust_files,
                      "Leave parked weights in their files even where writers cannot be held up");
    command->add_flag("--savable", process_.savable,
                      "Start it so that vramp save can make an image of it");
    CLI::Option* idle = add_time_option(
        *command, "--idle", idle_seconds_,
        "Suspend it after this long without GPU work, or sooner if another needs the room");
    command->add_option("--priority", launch_.rotation.priority,
                        "While it waits, busy processes of a lower one yield; by default 0");
    add_time_option(
        *command, "--slice", slice_seconds_,
        "While it is busy and an equal waits, it yields after this long; by default none")
        ->transform([this](const std::string& word) {
          has_slice_ = word != "none";
          return has_slice_ ? word : "0";
        });
    command->add_flag("--each", launch_.rotation.each,
                      "Its processes sleep and wake one by one, as a router's workers should");
    add_size_option(*command, "--need", launch_.need, "Make this much room before it starts")
        ->excludes("--each");
    const CLI::Option* memory = add_size_option(
        *command, "--memory", memory_cap_,
        "Cap what it and its descendants have on each GPU, and show that as the GPU's size");
    const CLI::Option* pin =
        command->add_flag("--pin")->description("Never suspend it automatically, even with --idle");
    add_suspension_options(*command);
    command->add_option("COMMAND", command_word_, "The program and its arguments")->required();
    command->callback([this, idle, memory, pin] {
      if (*memory) launch_.memory = memory_cap_;
      if (has_slice_ && !*idle) throw CLI::RequiresError("--slice", "--idle");
      if (has_slice_) launch_.rotation.slice_ms = std::llround(1000 * slice_seconds_);
      run_program(launch_, process_, *idle && !*pin ? std::optional(idle_seconds_) : std::nullopt);
    });
  }

  void add_process_commands() {
    CLI::App* command =
        add_process_command("suspend", "Move a CUDA process's GPU memory to the host");
    add_suspension_options(*command);
    command->callback([this] { suspend(process_, format()); });

    command = add_process_command("resume", "Put a suspended process back on the GPU");
    add_time_option(*command, "--wait", process_.wait_seconds,
                    "How long to wait for room; by default not at all");
    command->callback([this] { resume(process_, format()); });

    add_process_command("state", "Whether a CUDA process is running or suspended")
        ->callback([this] { state(process_, format()); });
  }

  void add_image_commands() {
    const auto add_folder = [this](CLI::App& command) {
      command.add_option("DIR", image_.folder, "The image's folder")
          ->required()
          ->check([](const std::string& path) { return path.empty() ? "the path is empty" : ""; });
    };
    CLI::App* command = add_process_command("save", "Save a running program to disk, and end it");
    add_folder(*command);
    command->add_flag("--keep-running", image_.keep_running, "Let it run on afterwards");
    command->add_flag("--standalone", image_.standalone,
                      "Put its weights in the image too, so that their files are not needed");
    add_time_option(*command, "--timeout", process_.timeout_seconds,
                    "How long its queued work may take; by default 30s");
    command->callback([this] { save(process_, image_, format()); });

    command = app_.add_subcommand("restore", "Run a saved program again, from where it was");
    add_folder(*command);
    command->add_option("--name", image_.name, "Its name; by default, the one that it had")
        ->check([](const std::string& name) { return detail::fault_in_process_name(name); });
    command->add_flag("--asleep", image_.asleep, "Take no GPU memory until its first request");
    command->add_flag("--or-start", image_.or_start,
                      "If the image is refused, run the command that first started the program");
    command->callback([this] { restore(image_); });
  }

  /// The program's arguments must reach it as they are, so the parser sees only the first.
  int set_program_aside(int argc, char** argv) {
    const std::vector<std::string> words(argv, argv + argc);
    if (words.size() < 2 || (words[1] != "run" && words[1] != "restore")) {
      // A program would inherit these two.
      detail::raise_process_limit(RLIMIT_NOFILE);
      std::signal(SIGXFSZ, SIG_IGN);
    }
    if (words.size() < 2 || words[1] != "run") return argc;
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

  CLI::App app_{
      "Load models onto a GPU at the speed of the link, keep them there, and suspend and resume "
      "CUDA processes.",
      "vramp"};
  LoadArguments load_;
  std::string tensor_;
  detail::LaunchOptions launch_;
  std::string command_word_;
  bool has_slice_ = false;
  double slice_seconds_ = 0;
  double idle_seconds_ = 0;
  std::uint64_t memory_cap_ = 0;
  ProcessArguments process_;
  ImageArguments image_;
  std::shared_ptr<void> room_;
  std::shared_ptr<void> bench_;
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
    complain(vramp::detail::out_of_host_memory().what());
  } catch (const std::exception& error) {
    complain(vramp::detail::printable(error.what()));
  }
  return vramp::cli::kFailed;
}
