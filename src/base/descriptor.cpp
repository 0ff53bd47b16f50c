#include "base/descriptor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/mutex.hpp"
#include "base/resources.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

Mutex owned_mutex;
// By descriptor number. Never freed, so it outlives exit().
std::vector<bool>* owned GUARDED_BY(owned_mutex) = nullptr;

void close_owned_in_child() {
  owned_mutex.assume_held();  // The fork was made under it.
  for (std::size_t fd = 0; owned != nullptr && fd < owned->size(); ++fd) {
    if ((*owned)[fd]) close(static_cast<int>(fd));
    (*owned)[fd] = false;
  }
  owned_mutex.unlock();
}

[[gnu::constructor]] void close_owned_on_fork() {
  pthread_atfork([] { owned_mutex.lock(); }, [] { owned_mutex.unlock(); }, close_owned_in_child);
}

struct flock lock_request(ByteRange bytes, ByteLock lock) {
  constexpr std::array<short, 3> kTypes{F_UNLCK, F_RDLCK, F_WRLCK};
  struct flock range{};
  range.l_type = kTypes[static_cast<std::size_t>(lock)];
  range.l_start = static_cast<off_t>(bytes.start);
  range.l_len = static_cast<off_t>(bytes.size);
  return range;
}

/// The kernel would answer with SIGXFSZ, which ends a process unless it expects that.
void require_allowed_size(std::uint64_t bytes, std::string_view action,
                          const std::string& subject) {
  if (bytes > process_limit(RLIMIT_FSIZE).value_or(UINT64_MAX))
    throw system_error(EFBIG, action, subject);
}

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) return;
  const auto index = static_cast<std::size_t>(fd);
  const MutexLock lock(owned_mutex);
  if (owned == nullptr) owned = new std::vector<bool>;
  if (owned->size() <= index) owned->resize((2 * index) + 1);
  (*owned)[index] = true;
}

Descriptor Descriptor::open(const std::filesystem::path& path, int flags, mode_t mode) {
  Descriptor opened(retry_on_signal([&] { return ::open(path.c_str(), flags | O_CLOEXEC, mode); }));
  if (!opened) throw system_error(errno, "open", path.native());
  return opened;
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : fd_(std::exchange(other.fd_, -1)), guard_(other.guard_), is_kept_(other.is_kept_) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  Descriptor taken(std::move(other));
  std::swap(fd_, taken.fd_);
  std::swap(guard_, taken.guard_);
  std::swap(is_kept_, taken.is_kept_);
  return *this;
}

Descriptor::~Descriptor() {
  if (get() < 0) return;
  {
    const MutexLock lock(owned_mutex);
    (*owned)[static_cast<std::size_t>(fd_)] = false;
  }
  close(fd_);
}

void Descriptor::keep_across_fork() {
  if (get() < 0) return;
  const MutexLock lock(owned_mutex);
  (*owned)[static_cast<std::size_t>(fd_)] = false;
  is_kept_ = true;
}

std::filesystem::path Descriptor::self_path() const { return text("/proc/self/fd/{}", get()); }

std::size_t read_at(int fd, std::span<std::byte> target, std::uint64_t offset,
                    const std::string& subject) {
  std::size_t done = 0;
  while (done < target.size()) {
    const ssize_t count = retry_on_signal([&] {
      return pread(fd, &target[done], target.size() - done, static_cast<off_t>(offset + done));
    });
    if (count < 0) throw system_error(errno, "read", subject);
    if (count == 0) break;
    done += static_cast<std::size_t>(count);
  }
  return done;
}

void write_at(int fd, std::span<const std::byte> bytes, std::uint64_t offset,
              const std::string& subject) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = retry_on_signal([&] {
      return pwrite(fd, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    });
    if (count < 0) throw system_error(errno, "write to", subject);
    done += static_cast<std::size_t>(count);
  }
}

void write_all(int fd, std::span<const std::byte> bytes, const std::string& subject) {
  while (!bytes.empty()) {
    const ssize_t count = retry_on_signal([&] { return write(fd, bytes.data(), bytes.size()); });
    if (count >= 0) {
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {
      wait_for(fd, POLLOUT, {}, subject);
    } else {
      throw system_error(errno, "write to", subject);
    }
  }
}

std::string read_to_end(int fd, const std::string& subject, const Deadline& deadline) {
  std::string all;
  std::array<char, 16384> buffer{};
  for (;;) {
    wait_for(fd, POLLIN, deadline, subject);
    const ssize_t count = retry_on_signal([&] { return read(fd, buffer.data(), buffer.size()); });
    if (count < 0) throw system_error(errno, "read", subject);
    if (count == 0) return all;
    all.append(buffer.data(), static_cast<std::size_t>(count));
  }
}

void wait_for(int fd, short events, const Deadline& deadline, std::string_view subject) {
  for (;;) {
    const auto sleep = deadline.next_check();
    const auto milliseconds =
        sleep ? std::chrono::ceil<std::chrono::milliseconds>(*sleep).count() : -1;
    pollfd watched{.fd = fd, .events = events, .revents = 0};
    const int ready = poll(&watched, 1, static_cast<int>(milliseconds));
    if (ready > 0) return;
    if (ready < 0 && errno != EINTR) throw system_error(errno, "wait for", std::string(subject));
    deadline.check(subject);
  }
}

void claim_room(int fd, std::uint64_t bytes, const std::string& folder) {
  const std::string action = text("find room for {} in", human_bytes(bytes));
  require_allowed_size(bytes, action, folder);
  if (bytes == 0 ||
      retry_on_signal([&] { return fallocate(fd, 0, 0, static_cast<off_t>(bytes)); }) == 0 ||
      errno == EOPNOTSUPP)
    return;
  throw system_error(errno, action, folder);
}

bool try_lock_byte(int fd, std::uint64_t byte, ByteLock lock, const std::string& subject) {
  return try_lock_range(fd, {byte, 1}, lock, subject);
}

bool try_lock_range(int fd, ByteRange range, ByteLock lock, const std::string& subject) {
  auto wanted = lock_request(range, lock);
  if (fcntl(fd, F_OFD_SETLK, &wanted) == 0) return true;
  if (errno == EAGAIN) return false;
  throw system_error(errno, "lock", subject);
}

bool is_byte_locked(int fd, std::uint64_t byte) noexcept {
  auto found = lock_request({byte, 1}, ByteLock::exclusive);
  return fcntl(fd, F_OFD_GETLK, &found) == 0 && found.l_type != F_UNLCK;
}

std::optional<ByteRange> lock_in_vacant_slot(int fd, ByteRange row, std::uint64_t slot_size,
                                             std::uint64_t bytes, const std::string& subject) {
  for (ByteRange own{row.start, bytes}; own.start < row.start + row.size; own.start += slot_size) {
    if (try_lock_range(fd, own, ByteLock::exclusive, subject)) return own;
  }
  return std::nullopt;
}

// The kernel shows one lock at a time, in no order, so both sides of each are searched again.
std::uint64_t count_locked_bytes(int fd, ByteRange range) {
  std::uint64_t count = 0;
  for (std::vector<ByteRange> unsearched{range}; !unsearched.empty();) {
    const auto [start, size] = unsearched.back();
    unsearched.pop_back();
    auto found = lock_request({start, size}, ByteLock::exclusive);
    if (size == 0) continue;
    if (fcntl(fd, F_OFD_GETLK, &found) != 0) throw system_error(errno, "read", "a file's locks");
    if (found.l_type == F_UNLCK) continue;
    const std::uint64_t end = start + size;
    const std::uint64_t from = std::max(start, static_cast<std::uint64_t>(found.l_start));
    const std::uint64_t to =
        found.l_len == 0 ? end
                         : std::min(end, static_cast<std::uint64_t>(found.l_start + found.l_len));
    count += to - from;
    unsearched.insert(unsearched.end(), {{start, from - start}, {to, end - to}});
  }
  return count;
}

Descriptor duplicate(int fd, const std::string& subject) {
  Descriptor copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy) throw system_error(errno, "keep a descriptor of", subject);
  return copy;
}

Descriptor create_memory_file(const char* label, std::size_t bytes) {
  require_allowed_size(bytes, "create the memory file", label);
  Descriptor file(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    const int error_number = errno;
    throw system_error(error_number, "create the memory file", label);
  }
  return file;
}

std::string_view memory_file_label(std::string_view link) noexcept {
  constexpr std::string_view kPrefix = "/memfd:";
  if (!link.starts_with(kPrefix)) return {};
  link.remove_prefix(kPrefix.size());
  return link.substr(0, link.rfind(" (deleted)"));
}

std::uint64_t file_size(int fd, const std::string& subject) {
  struct stat status{};
  if (fstat(fd, &status) != 0) throw system_error(errno, "examine", subject);
  return static_cast<std::uint64_t>(status.st_size);
}

void resize_file(int fd, std::uint64_t bytes, const std::string& subject) {
  require_allowed_size(bytes, "resize", subject);
  if (ftruncate(fd, static_cast<off_t>(bytes)) != 0) throw system_error(errno, "resize", subject);
}

}  // namespace vramp::detail
