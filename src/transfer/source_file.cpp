#include "transfer/source_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <chrono>

#include "base/log.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

Descriptor open_regular(const std::filesystem::path& path) {
  require_no_nul(path);
  // Looking first keeps a pipe from blocking open(), and a device from being opened at all.
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) {
    const int error_number = errno;
    std::error_code not_a_link;
    const auto target = std::filesystem::read_symlink(path, not_a_link);
    if (not_a_link || error_number != ENOENT) throw system_error(error_number, "open", path);
    throw Error(Errc::not_found, path,
                text("{} is a link to {}, which does not exist", quote(path.native()),
                     quote(target.native())),
                "Download the file again, or copy the folder with its links followed (`cp -rL`).");
  }
  if (!S_ISREG(status.st_mode)) {
    throw Error(Errc::invalid_file, path, text("{} is not a regular file", quote(path.native())));
  }
  return Descriptor::open(path, O_RDONLY);
}

Error changed_while_read(const std::filesystem::path& path, const FileStamp& before,
                         const FileStamp& now) {
  const auto change = now.bytes < before.bytes
                          ? text("shrank from {} to {} bytes", before.bytes, now.bytes)
                          : "was written to";
  return {Errc::file_changed, path,
          text("{} {} while it was being read", quote(path.native()), change),
          "Wait until whatever writes it has finished, then try again."};
}

}  // namespace

FileStamp stamp_of(const Descriptor& file, const std::filesystem::path& path) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw system_error(errno, "examine", path);
  const auto nanoseconds = [](timespec time) {  // Wraps for absurd dates, which is harmless.
    return static_cast<std::int64_t>((static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000U) +
                                     static_cast<std::uint64_t>(time.tv_nsec));
  };
  return {status.st_dev, status.st_ino, static_cast<std::uint64_t>(status.st_size),
          nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

std::string existing_folder(const std::filesystem::path& folder) {
  if (folder.empty()) return {};
  require_no_nul(folder);
  std::error_code failure;
  std::string found = std::filesystem::canonical(folder / "", failure);
  if (failure) throw system_error(failure.value(), "find the folder", folder);
  return found;
}

void require_no_nul(const std::filesystem::path& path) {
  if (path.native().find('\0') == std::string::npos) return;
  throw Error(Errc::invalid_argument, path,
              text("the path {} has a NUL in it", quote(path.native())));
}

SourceFile::SourceFile(std::filesystem::path path)
    : path_(std::move(path)), file_(open_regular(path_)), stamp_(stamp_of(file_, path_)) {}

SourceFile::SourceFile(std::filesystem::path path, Descriptor file)
    : path_(std::move(path)), file_(std::move(file)), stamp_(stamp_of(file_, path_)) {}

SourceFile::~SourceFile() {
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
}

void SourceFile::read(std::span<std::byte> target, std::uint64_t offset) const {
  const std::size_t count = read_at(file_.get(), target, offset, path_.native());
  if (count == target.size()) return;
  FileStamp now = stamp_of(file_, path_);
  now.bytes = std::min(now.bytes, offset + count);
  throw changed_while_read(path_, stamp_, now);
}

std::string SourceFile::read_text(std::uint64_t offset, std::size_t bytes) const {
  std::string content(bytes, '\0');
  read(std::as_writable_bytes(std::span(content)), offset);
  return content;
}

std::size_t SourceFile::read_direct(std::span<std::byte> blocks, std::uint64_t offset) const {
  const int fd = direct_descriptor();
  if (fd < 0) return 0;
  const ssize_t count = retry_on_signal(
      [&] { return pread(fd, blocks.data(), blocks.size(), static_cast<off_t>(offset)); });
  if (count >= 0) return static_cast<std::size_t>(count);
  // Some file systems accept the flag and refuse the reads. A true I/O error comes up again, and is
  // reported, in the buffered read that follows.
  if (!direct_refused_.exchange(true)) log(text("O_DIRECT reads fail for {}", path_.native()));
  return 0;
}

int SourceFile::direct_descriptor() const {
  std::call_once(direct_opened_, [&] {
    direct_ = Descriptor(open(file_.self_path().c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC));
    if (!direct_) log(text("O_DIRECT is refused for {}", path_.native()));
  });
  return direct_refused_ ? -1 : direct_.get();
}

void SourceFile::map_for_mincore() const {
  // To those who may not write a file, mincore() calls every page present. A page far past the end
  // shows that up.
  const std::size_t beyond = round_up(stamp_.bytes, kGiB) + kGiB;
  const std::size_t bytes = beyond + page_size();
  void* mapped = mmap(nullptr, bytes, PROT_NONE, MAP_SHARED, file_.get(), 0);
  if (mapped == MAP_FAILED) return;
  const std::span mapping(static_cast<std::byte*>(mapped), bytes);
  unsigned char present = 1;
  if (mincore(&mapping[beyond], 1, &present) == 0 && (present & 1U) == 0) {
    mapping_ = mapping;
  } else {
    munmap(mapped, bytes);
  }
}

bool SourceFile::is_page_cached(std::uint64_t page) const {
  if (!mapping_.empty()) {
    unsigned char present = 1;
    return mincore(&mapping_[page * page_size()], 1, &present) != 0 || (present & 1U) != 0;
  }
  std::byte probe{};
  const iovec target{&probe, 1};
  return preadv2(file_.get(), &target, 1, static_cast<off_t>(page * page_size()), RWF_NOWAIT) >=
             0 ||
         errno != EAGAIN;
}

bool SourceFile::is_cached(std::uint64_t offset, std::size_t bytes) const {
  std::call_once(mapped_, [&] { map_for_mincore(); });
  if (offset >= stamp_.bytes || bytes > stamp_.bytes - offset) return true;  // read() will object.
  // A probe by reading leaves its page in the cache, so no two loads should probe the same ones.
  constexpr std::size_t kSamples = 4;
  const std::size_t stride = bytes / kSamples;
  const auto noise =
      static_cast<std::size_t>(std::chrono::steady_clock::now().time_since_epoch().count());
  const std::size_t shift = stride > 0 ? noise * page_size() % stride : 0;
  for (std::size_t sample = 0, missing = 0; sample < kSamples; ++sample) {
    if (!is_page_cached((offset + (sample * stride) + shift) / page_size()) && ++missing == 2) {
      return false;
    }
  }
  return true;
}

void SourceFile::require_unchanged() const {
  // Not ctime: renaming or unlinking moves it, and leaves the open file as good as it was.
  const FileStamp now = stamp_of(file_, path_);
  if (now.bytes != stamp_.bytes || now.modified_ns != stamp_.modified_ns) {
    throw changed_while_read(path_, stamp_, now);
  }
}

}  // namespace vramp::detail
