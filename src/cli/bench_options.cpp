#include "cli/options.hpp"

namespace vramp::cli {
namespace {

class BenchCommands : CommonOptions {
 public:
  explicit BenchCommands(CLI::App& app) {
    CLI::App* bench =
        add_reporting(app, "bench", "Measure vramp against this machine's limits: all, or one");
    bench->require_subcommand(0, 1);
    add_device_option(*bench, device_);
    CLI::Option* size = add_size_option(*bench, "--size", size_of_all_, "For each that takes one");
    add_bench_load(*bench);
    add_bench_alloc(*bench);
    add_bench_io(*bench);
    add_bench_suspend(*bench);
    add_bench_ipc(*bench);
    for (CLI::App* one : bench->get_subcommands({})) one->excludes(size);
    bench->callback([this, bench] {
      if (bench->get_subcommands().empty()) bench_all(device_, size_of_all_, format());
    });
  }

 private:
  void add_scratch_option(CLI::App& command) {
    command.add_option("--dir", scratch_, "Where temporary files go; by default /var/tmp")
        ->type_name("DIR");
  }

  void add_bench_ipc(CLI::App& bench) {
    CLI::App* command = add_reporting(bench, "ipc", "Channels and barriers between two processes");
    add_device_option(*command, device_);
    command
        ->add_option("--messages", ipc_bench_.messages,
                     "For the memory's figure; the others scale with it. By default 1000000")
        ->check(CLI::Range(1, 100'000'000));
    command
        ->add_option("--python", ipc_bench_.python,
                     "One that has PyTorch and vramp; by default python3")
        ->type_name("PROGRAM");
    command->add_option("--peers", peers_, "A library with another transport to compare")
        ->type_name("LIBRARY");
    const CLI::Option* partner = command->add_flag("--partner")->group("");
    command->callback([this, partner] {
      ipc_bench_.peer_library = peers_;
      if (*partner) {
        serve_ipc_bench(Device::open(device_), ipc_bench_);
      } else {
        bench_ipc(device_, ipc_bench_, format());
      }
    });
  }

  void add_bench_io(CLI::App& bench) {
    CLI::App* command = add_reporting(bench, "io", "File I/O, against NVIDIA's libcufile");
    add_device_option(*command, device_);
    add_size_option(*command, "--size", io_bench_.bytes,
                    "Of the file; by default 4GiB, or what fits");
    add_scratch_option(*command);
    command->callback([this] {
      io_bench_.scratch = scratch_;
      bench_io(device_, io_bench_, format());
    });
  }

  void add_bench_suspend(CLI::App& bench) {
    CLI::App* command =
        add_reporting(bench, "suspend", "Suspending and resuming a PyTorch process");
    add_device_option(*command, device_);
    add_size_option(*command, "--size", suspend_bench_.bytes,
                    "Of its weights; by default 32GiB, or what fits");
    command
        ->add_option("--python", suspend_bench_.python, "One that has PyTorch; by default python3")
        ->type_name("PROGRAM");
    command->add_option("--runs", suspend_bench_.runs, "Of each of vramp's cycles; by default 3")
        ->check(CLI::Range(1, 1000));
    command->callback([this] { bench_suspend(device_, suspend_bench_, format()); });
  }

  void add_bench_alloc(CLI::App& bench) {
    CLI::App* command = add_reporting(bench, "alloc", "The memory manager");
    add_device_option(*command, device_);
    add_size_option(*command, "--size", alloc_bench_.bytes,
                    "Of the memory that it parks; by default 16GiB, or what fits");
    command->add_option("--peers", peers_, "A library of other allocators to compare")
        ->type_name("LIBRARY");
    command->callback([this] {
      alloc_bench_.peers = peers_;
      bench_alloc(device_, alloc_bench_, format());
    });
  }

  void add_bench_load(CLI::App& bench) {
    CLI::App* command = add_reporting(bench, "load", "Loading and attaching");
    CLI::Option* path = command->add_option(
        "PATH", path_, "A model; by default, a generated one shaped like Llama 3");
    add_device_option(*command, device_);
    add_size_option(*command, "--size", bench_.bytes,
                    "Of the generated model; by default 16GB, or what fits")
        ->excludes(path);
    command
        ->add_option("--save", save_to_, "Write the generated model to this folder, and leave it")
        ->type_name("DIR")
        ->excludes(path);
    add_scratch_option(*command);
    command->add_option("--runs", bench_.runs, "Calls timed after the first; by default 5")
        ->check(CLI::Range(1, 1000));
    command->callback([this] {
      bench_.model = path_;
      bench_.save_to = save_to_;
      bench_.scratch = scratch_;
      bench_load(device_, bench_, format());
    });
  }

  std::string device_ = "auto";
  std::uint64_t size_of_all_ = 0;
  std::string path_;
  std::string save_to_;
  std::string scratch_ = "/var/tmp";  // Unlike /tmp, it is on a disk.
  std::string peers_;
  detail::LoadBenchOptions bench_;
  detail::IoBenchOptions io_bench_;
  detail::IpcBenchOptions ipc_bench_;
  detail::SuspendBenchOptions suspend_bench_;
  detail::AllocBenchOptions alloc_bench_;
};

}  // namespace

std::shared_ptr<void> add_bench_commands(CLI::App& app) {
  return std::make_shared<BenchCommands>(app);
}

}  // namespace vramp::cli
