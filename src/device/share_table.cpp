#include "device/share_table.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "base/random.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kTableSubject = "the table of shared memory";

// The file begins with the epoch, and the rows follow. The saved bytes lie beyond all rows.
constexpr std::uint64_t kFirstRowOffset = 64;
constexpr std::uint64_t kSavedBytesOffset = 64 * kMiB;
constexpr std::uint64_t kRowBytes = sizeof(ShareTable::Row) + (2 * sizeof(std::uint64_t));
static_assert(kFirstRowOffset + (ShareTable::kRows * kRowBytes) <= kSavedBytesOffset);

constexpr std::uint64_t kRunningByte = 0;
constexpr std::uint64_t kAwayByte = 1;
constexpr std::uint64_t kWakingByte = 2;

std::uint64_t offset_of_row(std::uint64_t index) { return kFirstRowOffset + (index * kRowBytes); }

std::uint64_t offset_of_pin(std::uint64_t index, ShareTable::Pin which) {
  return offset_of_row(index) + sizeof(ShareTable::Row) +
         (static_cast<std::uint64_t>(which) * sizeof(std::uint64_t));
}

std::uint64_t read_table_word(int fd, std::uint64_t offset) {
  std::uint64_t word = 0;
  read_at(fd, std::as_writable_bytes(std::span(&word, 1)), offset, kTableSubject);
  return word;
}

void write_table_word(int fd, std::uint64_t offset, std::uint64_t word) {
  write_at(fd, std::as_bytes(std::span(&word, 1)), offset, kTableSubject);
}

struct JoinedTables {
  std::map<std::uint64_t, std::weak_ptr<ShareTable>> by_number;
};

bool try_table_lock(int fd, std::uint64_t byte, ByteLock lock) {
  return try_lock_byte(fd, byte, lock, kTableSubject);
}

void begin_epoch(int fd) { write_table_word(fd, 0, unpredictable_number() | 1U); }

}  // namespace

std::shared_ptr<ShareTable> ShareTable::create() {
  const std::uint64_t number = unpredictable_number() | 1U;
  Descriptor made(memfd_create(text("{}{:016x}", kShareTableLabel, number).c_str(), MFD_CLOEXEC));
  if (!made) throw system_error(errno, "create", kTableSubject);
  begin_epoch(made.get());
  try_table_lock(made.get(), kRunningByte, ByteLock::shared);
  return join(number, std::move(made));
}

std::shared_ptr<ShareTable> ShareTable::join(std::uint64_t number, Descriptor file) {
  return process_local<Guarded<JoinedTables>>().with([&](JoinedTables& tables) {
    std::erase_if(tables.by_number, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<ShareTable> table = tables.by_number[number].lock();
    if (!table) table = std::make_shared<ShareTable>(number, std::move(file));
    tables.by_number[number] = table;
    return table;
  });
}

std::vector<std::shared_ptr<ShareTable>> ShareTable::all_joined() {
  return process_local<Guarded<JoinedTables>>().with([](const JoinedTables& tables) {
    std::vector<std::shared_ptr<ShareTable>> all;
    for (const auto& [number, weak] : tables.by_number) {
      if (auto table = weak.lock()) all.push_back(std::move(table));
    }
    return all;
  });
}

// Nobody is alone while this member runs, so the lock is granted.
Descriptor ShareTable::open_for_newcomer() const {
  Descriptor file = Descriptor::open(file_.self_path(), O_RDWR);
  try_table_lock(file.get(), kRunningByte, ByteLock::shared);
  return file;
}

ShareTable::Row ShareTable::row(std::uint64_t index) const {
  Row found;
  read_at(fd(), std::as_writable_bytes(std::span(&found, 1)), offset_of_row(index), kTableSubject);
  return found;
}

void ShareTable::set_row(std::uint64_t index, const Row& row) const {
  write_at(fd(), std::as_bytes(std::span(&row, 1)), offset_of_row(index), kTableSubject);
}

std::uint64_t ShareTable::pin(std::uint64_t index, Pin which) const {
  return read_table_word(fd(), offset_of_pin(index, which));
}

void ShareTable::set_pin(std::uint64_t index, Pin which, std::uint64_t value) const {
  write_table_word(fd(), offset_of_pin(index, which), value);
}

bool ShareTable::try_to_own(std::uint64_t index) const {
  return try_table_lock(fd(), offset_of_row(index), ByteLock::exclusive);
}

void ShareTable::disown(std::uint64_t index) const noexcept {
  failure_of([&] { try_table_lock(fd(), offset_of_row(index), ByteLock::none); });
}

std::uint64_t ShareTable::epoch() const { return read_table_word(fd(), 0); }

std::uint64_t ShareTable::append(std::uint64_t bytes) const {
  const std::uint64_t start = std::max(kSavedBytesOffset, file_size(fd(), kTableSubject));
  resize_file(fd(), start + bytes, kTableSubject);
  return start;
}

// `away` comes first, so that the member is never without both.
void ShareTable::note_parked() const noexcept {
  failure_of([&] {
    note_attached(false);
    try_table_lock(fd(), kWakingByte, ByteLock::none);
    try_table_lock(fd(), kRunningByte, ByteLock::none);
  });
}

bool ShareTable::try_to_be_alone() const {
  return try_table_lock(fd(), kRunningByte, ByteLock::exclusive);
}

bool ShareTable::try_to_begin_waking() const {
  return try_table_lock(fd(), kWakingByte, ByteLock::shared) &&
         try_table_lock(fd(), kRunningByte, ByteLock::shared);
}

void ShareTable::note_attached(bool is_attached) const {
  try_table_lock(fd(), kAwayByte, is_attached ? ByteLock::none : ByteLock::shared);
}

bool ShareTable::are_others_attached() const noexcept { return !is_byte_locked(fd(), kAwayByte); }

void ShareTable::finish_waking() const {
  begin_epoch(fd());
  if (file_size(fd(), kTableSubject) > kSavedBytesOffset)
    resize_file(fd(), kSavedBytesOffset, kTableSubject);
  try_table_lock(fd(), kWakingByte, ByteLock::none);
}

bool ShareTable::is_another_waking() const noexcept { return is_byte_locked(fd(), kWakingByte); }

}  // namespace vramp::detail
