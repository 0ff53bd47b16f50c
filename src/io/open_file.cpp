#include "io/open_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <vector>

#include "base/settings.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

/// By inode. Two kinds of write to one page of the cache must not meet, and buffered ones would
/// only spin on the kernel's own lock.
struct WriteLocks {
  std::array<std::shared_mutex, 61> all;
};

Error unusable(OpError code, const std::string& name, std::string_view reason) {
  return {code, name, text("{} {}", quote(name), reason)};
}

}  // namespace

Engine chosen_engine(Engine engine) {
  if (engine != Engine::automatic) return engine;
  return gds_setting() ? Engine::gds : Engine::vramp;
}

OpenFile::OpenFile(int fd, std::string name, Engine engine) : name_(std::move(name)) {
  const int flags = fcntl(fd, F_GETFL);
  struct stat status{};
  if (flags < 0 || fstat(fd, &status) != 0)
    throw unusable(OpError::invalid_value, name_, "is not open");
  if (!S_ISREG(status.st_mode))
    throw unusable(OpError::invalid_file_type, name_, "is not a regular file");
  if ((flags & (O_APPEND | O_PATH)) != 0)
    throw unusable(OpError::invalid_file_open_flag, name_, "is open with O_APPEND or O_PATH");
  access_ = flags & O_ACCMODE;
  auto& locks = process_local<WriteLocks>().all;
  writing_ = &locks[status.st_ino % locks.size()];
  // Opened anew where that is allowed, since a mere copy would follow the caller's later flags.
  const auto reopened = [&](int extra) {
    return Descriptor(
        open(text("/proc/self/fd/{}", fd).c_str(), access_ | (flags & O_SYNC) | O_CLOEXEC | extra));
  };
  buffered_ = reopened(0);
  if (!buffered_ && (flags & O_DIRECT) != 0) {
    throw unusable(
        OpError::getnewfd_failed, name_,
        text("cannot be opened without O_DIRECT too: {}", std::generic_category().message(errno)));
  }
  if (!buffered_) buffered_ = duplicate(fd, name_);
  if ((flags & O_DIRECT) != 0) direct_ = reopened(O_DIRECT);
  if (chosen_engine(engine) == Engine::gds)
    gds_.emplace(direct_ ? direct_.get() : buffered_.get(), name_);
}

std::uint64_t OpenFile::size() const {
  guard_.check(name_);
  return file_size(buffered_.get(), name_);
}

void OpenFile::sync() const {
  guard_.check(name_);
  if (fdatasync(buffered_.get()) != 0) throw system_error(errno, "write to", name_);
}

void OpenFile::require_fit_for(Opcode opcode, std::uint64_t offset, std::size_t bytes) const {
  guard_.check(name_);
  if (opcode != Opcode::read && opcode != Opcode::write)
    throw unusable(OpError::invalid_value, name_, "can only be read or written");
  if (opcode == Opcode::read && access_ == O_WRONLY)
    throw unusable(OpError::invalid_file_open_flag, name_, "is not open for reading");
  if (opcode == Opcode::write && access_ == O_RDONLY)
    throw unusable(OpError::invalid_file_open_flag, name_, "is not open for writing");
  if (offset > INT64_MAX || bytes > INT64_MAX - offset)
    throw unusable(OpError::invalid_value, name_,
                   text("cannot have {} bytes at offset {}", bytes, offset));
}

std::size_t OpenFile::read_some(std::span<std::byte> target, std::uint64_t offset) const {
  return read_at(buffered_.get(), target, offset, name_);
}

void OpenFile::get(std::uint64_t offset, std::span<std::byte> target) {
  source().read(target, offset);
}

const SourceFile& OpenFile::source() {
  std::call_once(has_source_, [&] { source_.emplace(name_, duplicate(buffered_.get(), name_)); });
  return *source_;  // NOLINT(bugprone-unchecked-optional-access)
}

void OpenFile::put(std::uint64_t offset, std::span<const std::byte> source) {
  const std::size_t head =
      direct_ ? std::min(source.size(), round_up(offset, kDiskBlock) - offset) : source.size();
  const std::size_t whole = round_down(source.size() - head, kDiskBlock);
  write_buffered(source.first(head), offset);
  write_blocks(source.subspan(head, whole), offset + head);
  write_buffered(source.subspan(head + whole), offset + head + whole);
}

void OpenFile::write_buffered(std::span<const std::byte> source, std::uint64_t offset) {
  if (source.empty()) return;
  const std::scoped_lock lock(*writing_);
  write_at(buffered_.get(), source, offset, name_);
}

void OpenFile::write_blocks(std::span<const std::byte> source, std::uint64_t offset) {
  if (source.empty()) return;
  std::vector<std::byte> room;
  if (reinterpret_cast<std::uintptr_t>(source.data()) % kDiskBlock != 0) {
    room.resize(source.size() + kDiskBlock);
    std::byte* aligned =
        &room[kDiskBlock - (reinterpret_cast<std::uintptr_t>(room.data()) % kDiskBlock)];
    std::memcpy(aligned, source.data(), source.size());
    source = {aligned, source.size()};
  }
  try {
    const std::shared_lock lock(*writing_);
    write_at(direct_.get(), source, offset, name_);
  } catch (const Error& error) {
    // Some file systems take the flag and refuse the writes, or have larger blocks.
    if (error.code() != std::errc::invalid_argument) throw;
    write_buffered(source, offset);
  }
}

}  // namespace vramp::detail
