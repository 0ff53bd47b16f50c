#include "bench/io_bench.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "base/log.hpp"
#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "bench/cufile_client.hpp"
#include "bench/limits.hpp"
#include "bench/random_contents.hpp"
#include "bench/tools.hpp"
#include "device/gds.hpp"
#include "device/pinned_buffer.hpp"
#include "suspend/launch.hpp"
#include "vramp/error.hpp"
#include "vramp/region.hpp"
#include "vramp/save.hpp"
#include "vramp/stream.hpp"

namespace vramp::detail {
namespace {

using Registration = CufileClient::Registration;

struct IoSetting {
  void* library;
  Registration registration;
  std::size_t callers;
};

class IoBench {
 public:
  IoBench(Device& gpu, const IoBenchOptions& options, std::uint64_t bytes)
      : gpu_(gpu),
        deadline_(options.deadline),
        folder_(options.scratch),
        path_(folder_.path() / "file"),
        region_(Region::create(gpu, bytes)),
        memory_(region_.data(), bytes),
        ours_(dlopen(cufile_drop_in().c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (ours_ == nullptr) throw Error(Errc::not_found, "cufile", dlerror());
    report_.bytes = bytes;
    as_file_.files.push_back({.path = path_, .bytes = bytes, .metadata = {}});
  }

  IoBenchReport run() {
    write_random_contents(gpu_, {&memory_, 1}, deadline_);
    measure_saving();
    const double disk_writes = disk_write_rate();
    compare({"synced writes", IoFigure::Unit::bytes, 0, {}, disk_writes, "disk"}, {1, 16},
            [&](const IoSetting& setting) { return write_rate(setting); });
    if (evict_from_page_cache(as_file_)) {
      compare({"cold reads",
               IoFigure::Unit::bytes,
               0,
               {},
               measure_disk_rate(as_file_, deadline_),
               "disk"},
              {1, 16}, [&](const IoSetting& setting) {
                evict_from_page_cache(as_file_);
                return read_rate(setting, O_DIRECT, 1);
              });
    }
    read_into_page_cache(as_file_, deadline_);
    compare({"cached reads",
             IoFigure::Unit::bytes,
             0,
             {},
             measure_link_rate(gpu_, Direction::upload),
             "link"},
            {1, 4, 16}, [&](const IoSetting& setting) { return read_rate(setting, 0, 5); });
    for (const auto& [name, entries, bytes] :
         {std::tuple{"batches of 4 KiB reads", 128UL, 4 * kKiB},
          {"batches of 64 KiB reads", 64, 64 * kKiB},
          {"lone 4 KiB reads", 1, 4 * kKiB}}) {
      compare({name, IoFigure::Unit::operations}, {1},
              [&, entries = entries, bytes = bytes](const IoSetting& setting) {
                return small_rate(setting, entries, bytes);
              });
    }
    return report_;
  }

 private:
  /// vramp goes last, so that the file is then its work.
  template <class Measure>
  void compare(IoFigure figure, std::initializer_list<std::size_t> callers, Measure measure) {
    for (const Registration registration : {Registration::none, Registration::buffer}) {
      // It refuses those, and may abort afterwards.
      if (registration == Registration::buffer && figure.name.starts_with("batches")) continue;
      for (const std::size_t count : callers) {
        deadline_.check("the benchmark");
        try {
          const double rate = measure({gds_library(), registration, count});
          log(text("{}, NVIDIA's, {} callers, registered {}: {:.4g}", figure.name, count,
                   registration == Registration::buffer, rate));
          figure.nvidia = std::max(figure.nvidia.value_or(0), rate);
        } catch (const Error& error) {
          report_.nvidias_trouble = error.what();
          log(error.what());
        }
      }
    }
    // A disk's rate wanders, and its limit and NVIDIA's figure are each the best of several passes.
    for (int pass = 0; pass < (figure.limit_name == "disk" ? 3 : 1); ++pass)
      figure.vramp = std::max(figure.vramp, measure({ours_, Registration::none, 1}));
    log(text("{}, vramp: {:.4g} of {:.4g}", figure.name, figure.vramp, figure.limit.value_or(0)));
    report_.figures.push_back(std::move(figure));
  }

  std::unique_ptr<CufileClient> client(const IoSetting& setting, int flags) {
    return std::make_unique<CufileClient>(setting.library, gpu_, Descriptor::open(path_, flags),
                                          memory_, setting.registration);
  }

  template <class Move>
  void share_among_callers(const IoSetting& setting, Move move) const {
    const std::size_t share = memory_.size() / setting.callers;
    for_each_in_parallel(
        setting.callers, setting.callers,
        [&](std::size_t part, std::size_t /*thread*/) { move(part * share, share); });
  }

  [[nodiscard]] double rate_for(double seconds) const {
    return static_cast<double>(memory_.size()) / seconds;
  }

  void clear_memory() {
    Stream stream(gpu_);
    stream.fill(memory_.data(), std::byte{}, memory_.size());
    stream.synchronize();
  }

  double read_rate(const IoSetting& setting, int flags, int runs) {
    const auto file = client(setting, O_RDONLY | flags);
    std::vector<double> times;
    for (; runs > 0; --runs) {
      clear_memory();
      times.push_back(seconds_for([&] {
        share_among_callers(setting,
                            [&](std::size_t at, std::size_t bytes) { file->read(at, bytes); });
      }));
    }
    verify_random_contents(gpu_, {&memory_, 1}, deadline_);
    return rate_for(median(times));
  }

  /// Every writer gets a new file that has its room already.
  void renew_file() const {
    std::filesystem::remove(path_);
    const Descriptor file = Descriptor::open(path_, O_WRONLY | O_CREAT);
    std::ignore = fallocate(file.get(), 0, 0, static_cast<off_t>(memory_.size()));
    fsync(file.get());
  }

  double write_rate(const IoSetting& setting) {
    renew_file();
    const auto file = client(setting, O_RDWR | O_DIRECT);
    return rate_for(seconds_for([&] {
      share_among_callers(setting,
                          [&](std::size_t at, std::size_t bytes) { file->write(at, bytes); });
      file->sync();
    }));
  }

  double disk_write_rate() {
    const PinnedBuffer random(Device::open("host"), 16 * kMiB);
    fill_random(random.bytes(), 1);
    double best = 0;
    for (const auto& [threads, block] : {std::pair{4UL, 16 * kMiB}, {16, 4 * kMiB}, {64, kMiB}}) {
      renew_file();
      const Descriptor file = Descriptor::open(path_, O_WRONLY | O_DIRECT);
      best = std::max(best, rate_for(seconds_for([&, threads = threads, block = block] {
                        for_each_in_parallel(memory_.size() / block, threads,
                                             [&](std::size_t index, std::size_t /*thread*/) {
                                               write_at(file.get(), random.bytes().first(block),
                                                        index * block, path_);
                                             });
                        fdatasync(file.get());
                      })));
    }
    return best;
  }

  double small_rate(const IoSetting& setting, std::size_t entries, std::size_t bytes) {
    const auto file = client(setting, O_RDONLY);
    std::mt19937_64 numbers(bytes);
    std::vector<std::uint64_t> offsets(entries);
    std::vector<double> times;
    clear_memory();
    const auto end = Deadline::Clock::now() + std::chrono::milliseconds(500);
    while (times.size() < 10 || Deadline::Clock::now() < end) {
      for (std::uint64_t& offset : offsets) offset = numbers() % (memory_.size() / bytes) * bytes;
      times.push_back(seconds_for(
          [&] { entries > 1 ? file->read_batch(offsets, bytes) : file->read(offsets[0], bytes); }));
    }
    for (const std::uint64_t offset : offsets) require_as_in_file(offset, bytes, offset);
    return static_cast<double>(entries) / median(times);
  }

  void require_as_in_file(std::uint64_t offset, std::size_t bytes, std::uint64_t in_file) {
    std::vector<std::byte> found(bytes);
    std::vector<std::byte> expected(bytes);
    Stream stream(gpu_);
    stream.download(found, &memory_[offset]);
    stream.synchronize();
    read_at(Descriptor::open(path_, O_RDONLY).get(), expected, in_file, path_);
    if (found != expected)
      throw Error(Errc::device_failure, "bench", "the bytes differ from the file's");
  }

  void measure_saving() {
    constexpr std::size_t kTensorBytes = 64 * kMiB;
    std::vector<TensorView> tensors;
    // save_file sorts tensors by name, so the names are padded to keep the order of the memory.
    for (std::size_t at = 0; at < memory_.size(); at += kTensorBytes)
      tensors.push_back({text("{:020}", at), DType::bf16, {kTensorBytes / 2}, &memory_[at]});
    const PinnedBuffer on_host(Device::open("host"), memory_.size());
    fill_random(on_host.bytes(), 2);
    std::vector<double> plain;
    std::vector<double> saved;
    for (int run = 0; run < 3; ++run) {
      std::filesystem::remove(path_);
      plain.push_back(seconds_for([&] {
        write_all(Descriptor::open(path_, O_WRONLY | O_CREAT).get(), on_host.bytes(), path_);
      }));
      std::filesystem::remove(path_);
      saved.push_back(seconds_for([&] { save_file(tensors, path_, {.deadline = deadline_}); }));
    }
    const std::uint64_t header = std::filesystem::file_size(path_) - memory_.size();
    for (std::size_t at = 0; at < memory_.size(); at += kTensorBytes)
      require_as_in_file(at, kTensorBytes, header + at);
    report_.figures.push_back({"save_file, unsynced",
                               IoFigure::Unit::bytes,
                               rate_for(median(saved)),
                               {},
                               rate_for(median(plain)),
                               "plain write"});
  }

  Device& gpu_;
  Deadline deadline_;
  ScratchFolder folder_;
  std::filesystem::path path_;
  Region region_;
  std::span<std::byte> memory_;
  void* ours_;
  CheckpointInfo as_file_;
  IoBenchReport report_;
};

}  // namespace

IoBenchReport run_io_bench(Device& gpu, const IoBenchOptions& options) {
  if (gpu.kind() != DeviceKind::cuda)
    throw Error(Errc::no_device, gpu.name(),
                "this benchmark compares with cuFile, which needs a GPU", "See `vramp doctor`.");
  const std::uint64_t bytes =
      options.bytes > 0 ? options.bytes
                        : std::min({4 * kGiB, gpu.memory().free / 2, host_memory().available / 4});
  tune_nvidias_library();
  return IoBench(gpu, options, round_up(bytes, 64 * kMiB)).run();
}

}  // namespace vramp::detail
