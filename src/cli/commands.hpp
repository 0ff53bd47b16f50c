#pragma once

#include <cstdint>
#include <string>

#include "bench/alloc_bench.hpp"
#include "bench/io_bench.hpp"
#include "bench/ipc_bench.hpp"
#include "bench/load_bench.hpp"
#include "bench/suspend_bench.hpp"
#include "protocol/reading.hpp"
#include "suspend/launch.hpp"

// One function for each command. They print results on stdout and throw on failure.

namespace vramp::cli {

enum class Format { text, json };

/// Whether nothing is broken.
bool doctor(Format format);

void inspect(const std::string& path, Format format);

struct LoadArguments {
  std::string path;
  std::string name;
  std::string device = "auto";
  detail::Reading reading{};
  std::string revision{};
  bool remember = false;
};

void load(const LoadArguments& arguments, Format format);
void list(Format format);
void drop(const std::string& name, Format format);
void drop_all(Format format);
void park(const std::string& name, Format format);
void wake(const std::string& name, Format format);
void cat(const std::string& name, const std::string& tensor_name);

struct ProcessArguments {
  std::string process;  ///< A pid or a name.
  double timeout_seconds = 30;
  double wait_seconds = 0;
  std::string folder;
  bool keep_context = false;
  bool keep_copy = false;
  bool savable = false;
};

/// `word` is a pid or a name.
pid_t pid_of(const std::string& word);
std::chrono::milliseconds in_milliseconds(double seconds);

[[noreturn]] void run_program(detail::LaunchOptions launch, const ProcessArguments& suspension,
                              std::optional<double> idle_seconds);
void suspend(const ProcessArguments& arguments, Format format);
void resume(const ProcessArguments& arguments, Format format);
void state(const ProcessArguments& arguments, Format format);

struct ImageArguments {
  std::string folder;
  std::optional<std::string> name;
  bool keep_running = false;
  bool standalone = false;
  bool asleep = false;
  bool or_start = false;
};

void save(const ProcessArguments& process, const ImageArguments& image, Format format);

/// It does not return, but for an error.
void restore(const ImageArguments& image);

/// Each that is given is set; "none" lifts it.
struct BudgetArguments {
  std::string device = "cuda";
  std::optional<std::optional<std::uint64_t>> gpu;
  std::optional<std::optional<std::uint64_t>> host;
  std::optional<std::string> spill;
};

void budget(const BudgetArguments& arguments, Format format);
[[noreturn]] void keeper_in_foreground();
void stop_keeper();
void top(Format format);
void metrics();

/// `bytes` is 0 for each one's default.
void bench_all(const std::string& device_name, std::uint64_t bytes, Format format);
void bench_suspend(const std::string& device_name, detail::SuspendBenchOptions options,
                   Format format);
void bench_alloc(const std::string& device_name, detail::AllocBenchOptions options, Format format);
void bench_io(const std::string& device_name, detail::IoBenchOptions options, Format format);
void bench_ipc(const std::string& device_name, detail::IpcBenchOptions options, Format format);
void bench_load(const std::string& device_name, detail::LoadBenchOptions options, Format format);

}  // namespace vramp::cli
