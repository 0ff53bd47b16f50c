#include "snapshot/parked_bytes.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "base/newer_linux.hpp"
#include "base/resources.hpp"
#include "base/settings.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "device/host/host_backend.hpp"
#include "device/waiting.hpp"
#include "transfer/source_file.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kCopyLabel = "vramp-kept-copy";

struct Releases {
  std::atomic<int> under_way{0};
};

/// In pieces, since one munmap would hold up every page fault of the process meanwhile.
void release_memory(std::span<std::byte> memory, std::shared_ptr<const Descriptor> file) noexcept {
  constexpr std::size_t kPiece = 64 * kMiB;
  for (std::size_t at = 0; at < memory.size(); at += kPiece)
    madvise(&memory[at], std::min(kPiece, memory.size() - at), MADV_DONTNEED);
  munmap(memory.data(), memory.size());
  file = nullptr;
  --process_local<Releases>().under_way;
}

class ParkedInMemory final : public ParkedBytes {
 public:
  /// The memory is that of `file`, unless that is empty.
  ParkedInMemory(std::size_t bytes, Descriptor file)
      : memory_(map_huge_aligned(round_up(bytes, kHugePage), PROT_READ | PROT_WRITE)),
        first_touches_(file ? memory_.size() / kHugePage : 0) {
    if (file) {
      const auto failure = failure_of([&] {
        file_ = std::make_shared<Descriptor>(std::move(file));
        source_ = {file_, stamp_of(*file_, kCopyLabel), true};
        if (mmap(memory_.data(), memory_.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                 file_->get(), 0) == MAP_FAILED)
          throw system_error(errno, "map", kCopyLabel);
      });
      if (failure) munmap(memory_.data(), memory_.size());
      if (failure) std::rethrow_exception(failure);
    }
    madvise(memory_.data(), memory_.size(), MADV_HUGEPAGE);
    madvise(memory_.data(), memory_.size(), MADV_DONTFORK);
  }

  ~ParkedInMemory() override {
    auto unmap = [memory = memory_, file = std::move(file_)]() mutable {
      release_memory(memory, std::move(file));
    };
    ++process_local<Releases>().under_way;
    // It takes over 3 ms a GiB, which a wake need not wait for.
    if (memory_.size() < kGiB || failure_of([&] { start_thread("vramp-release", unmap).detach(); }))
      unmap();
  }

  void get(std::uint64_t offset, std::span<std::byte> target) override {
    PlainBytes(memory_).get(offset, target);
  }

  void put(std::uint64_t offset, std::span<const std::byte> source) override {
    for (std::size_t page = offset / kHugePage; file_ && page * kHugePage < offset + source.size();
         ++page)
      std::call_once(first_touches_[page], [&] { std::ignore = make_page_huge(page); });
    PlainBytes(memory_).put(offset, source);
  }

  void commit() override {}

  [[nodiscard]] const SharedSource* as_source() const noexcept override {
    return file_ ? &source_ : nullptr;
  }

  /// Few systems give a memory file huge pages by themselves. Linux 6.1 and later do when asked, if
  /// one small page is there.
  [[nodiscard]] bool make_page_huge(std::size_t page) {
    memory_[page * kHugePage] = std::byte{};
    return madvise(&memory_[page * kHugePage], kHugePage, kMadvCollapse) == 0;
  }

 private:
  std::span<std::byte> memory_;
  std::shared_ptr<const Descriptor> file_;
  SharedSource source_;
  std::vector<std::once_flag> first_touches_;  // Of a file's huge pages.
};

class ParkedInFile final : public ParkedBytes {
 public:
  ParkedInFile(const std::filesystem::path& folder, std::size_t bytes, Name kept)
      : folder_(folder), is_named_(kept == Name::kept) {
    require_no_nul(folder);
    std::string name = folder / "vramp-parked-XXXXXX";
    *file_ = Descriptor(mkostemp(name.data(), O_CLOEXEC));
    if (!*file_) throw system_error(errno, "make a file in", folder_);
    if (!is_named_) unlink(name.c_str());
    require_room_in_file(*file_, bytes, folder_);
    claim_room(file_->get(), bytes, folder_);
    source_ = {file_, stamp_of(*file_, folder_)};
  }

  void get(std::uint64_t offset, std::span<std::byte> target) override {
    const bool whole = read_at(file_->get(), target, offset, folder_) == target.size();
    for_each_part(target, offset, [&](std::span<const std::byte> part, std::uint64_t at) {
      const std::uint64_t checksum = XXH3_64bits(part.data(), part.size());
      const MutexLock lock(mutex_);
      if (whole && checksums_.at(at) == checksum) return;
      throw Error(Errc::invalid_file, folder_,
                  text("the bytes parked in {} are damaged at offset {}", quote(folder_), at),
                  "They were not loaded, and all stays parked. If the disk gives the same again, "
                  "they are lost.");
    });
  }

  void put(std::uint64_t offset, std::span<const std::byte> source) override {
    write_at(file_->get(), source, offset, folder_);
    for_each_part(source, offset, [&](std::span<const std::byte> part, std::uint64_t at) {
      const std::uint64_t checksum = XXH3_64bits(part.data(), part.size());
      const MutexLock lock(mutex_);
      checksums_[at] = checksum;
    });
  }

  void commit() override {
    // Write errors show only now, and only clean pages can leave the host's memory.
    if (fdatasync(file_->get()) != 0) throw system_error(errno, "write to", folder_);
    if (!is_named_) posix_fadvise(file_->get(), 0, 0, POSIX_FADV_DONTNEED);
  }

  [[nodiscard]] const SharedSource* as_source() const noexcept override {
    return is_named_ ? &source_ : nullptr;
  }

 private:
  std::string folder_;
  bool is_named_;  // Its checksum is about to be taken, so it stays in the page cache.
  std::shared_ptr<Descriptor> file_ = std::make_shared<Descriptor>();
  SharedSource source_;
  Mutex mutex_;
  // By the part's offset.
  std::unordered_map<std::uint64_t, std::uint64_t> checksums_ GUARDED_BY(mutex_);
};

}  // namespace

void require_host_memory(std::size_t bytes, std::string_view advice) {
  const auto room = [] {
    const std::uint64_t available = host_memory().available;
    return available - std::min(available, kHostHeadroom);
  };
  if (bytes <= room()) return;
  poll_until([] { return process_local<Releases>().under_way == 0; }, "host memory", {});
  if (const auto free = room(); bytes > free) {
    throw OutOfMemory(
        "host", bytes, free, Limit::device,
        text("it needs {} of host memory and {} is free", human_bytes(bytes), human_bytes(free)),
        advice);
  }
}

void require_room_in_file(const Descriptor& file, std::size_t bytes, const std::string& folder) {
  struct statfs disk{};
  if (fstatfs(file.get(), &disk) != 0) return;
  if (disk.f_type == TMPFS_MAGIC)
    require_host_memory(bytes,
                        "Nothing was moved. That folder is in memory; choose one on a disk.");
  const std::uint64_t free = disk.f_bavail * static_cast<std::uint64_t>(disk.f_frsize);
  if (disk.f_blocks == 0 || bytes <= free) return;
  throw Error(std::make_error_code(std::errc::no_space_on_device), folder,
              text("it needs {} in {} and {} is free", human_bytes(bytes), quote(folder),
                   human_bytes(free)),
              "Nothing was moved.");
}

std::unique_ptr<ParkedBytes> ParkedBytes::in_memory(std::size_t bytes) {
  require_host_memory(bytes, "Nothing was moved. Park it in a folder instead.");
  return std::make_unique<ParkedInMemory>(bytes, Descriptor());
}

std::unique_ptr<ParkedBytes> ParkedBytes::in_shareable_memory(std::size_t bytes) {
  require_host_memory(bytes, "Nothing was moved. Park it in a folder instead.");
  std::unique_ptr<ParkedInMemory> shareable;
  const auto failure = failure_of([&] {
    shareable = std::make_unique<ParkedInMemory>(
        bytes, create_memory_file(kCopyLabel, round_up(bytes, kHugePage)));
  });
  if (!failure && (shareable->make_page_huge(0) || worker_setting() == WorkerPolicy::on))
    return shareable;
  return in_memory(bytes);
}

std::unique_ptr<ParkedBytes> ParkedBytes::in_folder(const std::filesystem::path& folder,
                                                    std::size_t bytes, Name name) {
  return std::make_unique<ParkedInFile>(folder, bytes, name);
}

}  // namespace vramp::detail
