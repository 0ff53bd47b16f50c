#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/lifetime.hpp"
#include "vramp/deadline.hpp"

namespace vramp::detail {

/// Owns a file descriptor, which must be close-on-exec. Move-only.
/// It is also closed in a forked child: descriptors keep device memory allocated and tell the
/// keeper who is alive, so a child that merely inherited one must not count.
class Descriptor {
 public:
  Descriptor() = default;

  /// A negative `fd` gives an empty object, with errno untouched.
  explicit Descriptor(int fd);

  static Descriptor open(const std::filesystem::path& path, int flags, mode_t mode = 0600);

  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  /// Leaves it open, and usable, in forked children. For plain files, which hold nothing alive.
  void keep_across_fork();

  [[nodiscard]] int get() const noexcept { return guard_.inherited() && !is_kept_ ? -1 : fd_; }
  explicit operator bool() const noexcept { return get() >= 0; }

  /// A path that names this very file, whatever has happened to its own.
  [[nodiscard]] std::filesystem::path self_path() const;

 private:
  int fd_ = -1;
  ForkGuard guard_;
  bool is_kept_ = false;
};

/// Fills `target` from `offset` on. Returns the count, which is short only at the end of the file.
std::size_t read_at(int fd, std::span<std::byte> target, std::uint64_t offset,
                    const std::string& subject);
void write_at(int fd, std::span<const std::byte> bytes, std::uint64_t offset,
              const std::string& subject);
void write_all(int fd, std::span<const std::byte> bytes, const std::string& subject);

/// From the descriptor's position to its end.
std::string read_to_end(int fd, const std::string& subject, const Deadline& deadline = {});

/// Returns when poll() reports one of `events`, an error or a hang-up.
void wait_for(int fd, short events, const Deadline& deadline, std::string_view subject);

/// Where the file system can promise room, a full disk shows here, before anything is written.
void claim_room(int fd, std::uint64_t bytes, const std::string& folder);

/// A lock on one byte of a file. It belongs to the open file, so the kernel keeps it for exactly as
/// long as any process has that. False if another's lock is in the way.
enum class ByteLock { none, shared, exclusive };
bool try_lock_byte(int fd, std::uint64_t byte, ByteLock lock, const std::string& subject);

/// Whether another open file has one.
bool is_byte_locked(int fd, std::uint64_t byte) noexcept;

struct ByteRange {
  std::uint64_t start = 0;
  std::uint64_t size = 0;
};

/// As try_lock_byte(), for a range that is not empty.
bool try_lock_range(int fd, ByteRange range, ByteLock lock, const std::string& subject);

/// Divides `row` into slots of `slot_size`, and locks `bytes` at the start of the first one where
/// that is possible. Holders that each do so show their sum to count_locked_bytes().
std::optional<ByteRange> lock_in_vacant_slot(int fd, ByteRange row, std::uint64_t slot_size,
                                             std::uint64_t bytes, const std::string& subject);

/// How many bytes of the range other open files have locked.
std::uint64_t count_locked_bytes(int fd, ByteRange range);

Descriptor duplicate(int fd, const std::string& subject);

/// A file in memory whose size is fixed. `label` shows in /proc.
Descriptor create_memory_file(const char* label, std::size_t bytes);

/// The label of the memory file that a link in /proc/PID/fd names. It is empty for any other file.
std::string_view memory_file_label(std::string_view link) noexcept;

std::uint64_t file_size(int fd, const std::string& subject);
void resize_file(int fd, std::uint64_t bytes, const std::string& subject);

inline std::span<const std::byte> bytes_of(std::string_view chars) {
  return std::as_bytes(std::span(chars));
}

/// The value that `bytes` begin with. Bytes that are missing read as zero.
template <class T>
T first_in(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace vramp::detail
