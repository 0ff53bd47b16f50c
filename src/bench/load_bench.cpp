#include "bench/load_bench.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>

#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "bench/limits.hpp"
#include "bench/synthetic_model.hpp"
#include "bench/tools.hpp"
#include "model/loader.hpp"
#include "transfer/source_file.hpp"
#include "vramp/resident.hpp"

namespace vramp::detail {
namespace {

void verify(const Bundle& bundle, const CheckpointInfo& model, const Deadline& deadline) {
  std::vector<std::unique_ptr<SourceFile>> files;
  files.reserve(model.files.size());
  for (const FileInfo& file : model.files) files.push_back(std::make_unique<SourceFile>(file.path));
  for_each_in_parallel(
      model.tensors.size(), std::min<std::size_t>(usable_cpus(), 16),
      [&](std::size_t index, std::size_t /*thread*/) {
        const TensorInfo& expected = model.tensors[index];
        const Tensor tensor = bundle.at(expected.name);
        const std::size_t step = std::min(expected.bytes, 2 * kMiB);
        std::vector<std::byte> buffer(2 * step);
        for (std::size_t at = 0; at < expected.bytes; at += step) {
          const auto loaded = std::span(buffer).first(std::min(step, expected.bytes - at));
          const auto stored = std::span(buffer).subspan(step, loaded.size());
          tensor.copy_to_host(loaded, at, deadline);
          files[expected.file]->read(stored, expected.offset + at);
          if (std::memcmp(loaded.data(), stored.data(), loaded.size()) == 0) continue;
          throw Error(Errc::device_failure, expected.name,
                      text("tensor {} differs from its file", quote(expected.name)));
        }
      });
}

std::uint64_t process_bytes(std::string_view counter) {
  return read_counter("/proc/self/status", counter) * kKiB;
}

/// Drops a bundle on the way out, whichever way that is.
struct BenchBundle {
  std::string name = text("bench-{}", getpid());

  BenchBundle() = default;
  BenchBundle(const BenchBundle&) = delete;
  BenchBundle& operator=(const BenchBundle&) = delete;
  ~BenchBundle() {
    try {
      drop(name);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the load never got as far as the name.
    }
  }
};

class LoadBench {
 public:
  LoadBench(Device& device, const LoadBenchOptions& options)
      : device_(device), options_(options), scratch_(options.scratch) {}

  LoadBenchReport run() {
    const auto free = device_.memory().free;  // This starts the context, outside every timing.
    const auto path = options_.model.empty() ? generate_model(free) : options_.model;
    const CheckpointInfo model = inspect(path);
    report_.bytes = model.bytes;
    report_.tensors = model.tensors.size();
    read_into_page_cache(model, options_.deadline);
    const double link_before = measure_link_rate(device_, Direction::upload);
    baseline_bytes_ = process_bytes("VmRSS:");

    report_.warm = repeat([&](bool check) { return timed_load(path, model, check); });
    measure_resident(path, model);
    measure_cold(path, model);
    // A neighbour can take the link for a moment, and a low reading would flatter the loads.
    report_.link_rate = std::max(link_before, measure_link_rate(device_, Direction::upload));
    measure_tiny_tensors();
    return report_;
  }

 private:
  [[nodiscard]] std::filesystem::path generate_model(std::uint64_t free) const {
    if (options_.save_to.empty()) return write_model(scratch_.path(), free);
    // An index of ours beside a real model would win over it. And the folder appears whole, so that
    // an interrupted run leaves nothing to be mistaken for a model.
    const auto target = (std::filesystem::absolute(options_.save_to) / "").parent_path();
    std::error_code failure;
    if (std::filesystem::exists(target, failure) && !std::filesystem::is_empty(target, failure)) {
      throw Error(Errc::invalid_argument, target, text("{} is not empty", quote(target.native())),
                  "Name a new folder for --save.");
    }
    std::filesystem::create_directories(target.parent_path(), failure);
    const ScratchFolder draft(target.parent_path());
    std::filesystem::rename(write_model(draft.path(), free), target, failure);
    if (failure) throw system_error(failure.value(), "create", target);
    return target;
  }

  [[nodiscard]] std::filesystem::path write_model(const std::filesystem::path& folder,
                                                  std::uint64_t free) const {
    // It has to fit in the page cache, and, on the host, once more beside that.
    const auto fitting = std::min({kLlamaBytes, free / 2, host_memory().available / 3,
                                   std::filesystem::space(folder).available / 2});
    write_llama_shaped(folder, options_.bytes > 0 ? options_.bytes : fitting, options_.deadline);
    return folder;
  }

  /// `timed(check)` returns seconds. The first and the last result are checked.
  template <class Timed>
  [[nodiscard]] Timings repeat(Timed timed) const {
    const double first = timed(true);
    std::vector<double> later;
    while (later.size() < options_.runs) later.push_back(timed(later.size() + 1 == options_.runs));
    return {first, median(later)};
  }

  template <class Open>
  double time_until_usable(Open open, const CheckpointInfo& model, bool check) {
    std::ofstream("/proc/self/clear_refs") << 5;  // Starts the peak afresh.
    std::optional<Bundle> bundle;
    std::vector<Tensor> tensors;
    const double seconds = seconds_for([&] { tensors = bundle.emplace(open()).tensors(); });
    const auto peak = process_bytes("VmHWM:");
    const auto tensors_own =
        device_.kind() == DeviceKind::host ? region_bytes_for(model.tensors) : 0;
    const auto not_ours = baseline_bytes_ + tensors_own;
    report_.host_memory_bytes =
        std::max(report_.host_memory_bytes, peak - std::min(peak, not_ours));
    if (check && bundle) verify(*bundle, model, options_.deadline);
    return seconds;
  }

  double timed_load(const std::filesystem::path& path, const CheckpointInfo& model, bool check) {
    return time_until_usable(
        [&] { return load_file(path, device_, {.deadline = options_.deadline}); }, model, check);
  }

  void measure_resident(const std::filesystem::path& path, const CheckpointInfo& model) {
    const BenchBundle bundle;
    bool reused = false;
    const double seconds = seconds_for(
        [&] { reused = load(path, bundle.name, device_, {.deadline = options_.deadline}).reused; });
    if (!reused) report_.resident_seconds = seconds;
    report_.attach = repeat([&](bool check) {
      return time_until_usable([&] { return attach(bundle.name, options_.deadline); }, model,
                               check);
    });
  }

  void measure_cold(const std::filesystem::path& path, const CheckpointInfo& model) {
    if (!evict_from_page_cache(model)) return;
    report_.disk_rate = measure_disk_rate(model, options_.deadline);
    std::vector<double> seconds;
    for (std::size_t left = std::min<std::size_t>(options_.runs, 3); left > 0; --left) {
      evict_from_page_cache(model);
      seconds.push_back(timed_load(path, model, left == 1));
    }
    report_.cold_seconds = median(seconds);
  }

  /// The two sizes take turns, so that a change in the machine's speed falls on both.
  void measure_tiny_tensors() {
    struct Sample {
      std::filesystem::path file;
      CheckpointInfo model;
      std::vector<double> seconds;
    };
    const ScratchFolder folder(scratch_.path());
    const auto prepare = [&](std::size_t count) {
      const auto file = folder.path() / text("{}.safetensors", count);
      write_tiny_tensors(file, count, options_.deadline);
      Sample sample{file, inspect(file), {}};
      timed_load(file, sample.model, true);
      return sample;
    };
    std::array samples{prepare(10'000), prepare(100'000)};
    for (std::size_t left = options_.runs; left > 0; --left) {
      for (auto& [file, model, seconds] : samples)
        seconds.push_back(timed_load(file, model, left == 1));
    }
    report_.seconds_for_10k_tensors = median(samples[0].seconds);
    report_.seconds_for_100k_tensors = median(samples[1].seconds);
  }

  Device& device_;
  const LoadBenchOptions& options_;
  ScratchFolder scratch_;
  std::uint64_t baseline_bytes_ = 0;
  LoadBenchReport report_;
};

}  // namespace

LoadBenchReport run_load_bench(Device& device, const LoadBenchOptions& options) {
  return LoadBench(device, options).run();
}

}  // namespace vramp::detail
