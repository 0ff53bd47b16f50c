#include "snapshot/file_references.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "base/failure.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

/// No chunk of the pipeline is larger, so it cuts a reference only at multiples of kPartBytes.
constexpr std::uint64_t kReferenceAlignment = 4 * kMiB;

}  // namespace

void FileReferences::note_trouble(const std::string& trouble) {
  if (trouble_.empty()) trouble_ = trouble;
}

void FileReferences::open(const std::string& path, File& file) {
  if (purpose_ == SavePurpose::standalone_image) {
    file = {};
    return;
  }
  try {
    file.open = std::make_unique<GuardedFile>(path, purpose_);
    file.stamp = file.open->stamp();
  } catch (const Error& error) {
    file.stamp.reset();
    note_trouble(cause_of(error));
  }
  file.is_reliable = file.open != nullptr;
}

void FileReferences::check_files() {
  for (auto& [path, file] : files_) {
    if (!file.is_reliable || file.open->is_intact()) continue;
    file.is_reliable = false;
    note_trouble(text("{} has changed", quote(path)));
  }
}

bool FileReferences::is_reliable(std::uint64_t offset) const {
  const auto found = references_.find(offset);
  return found != references_.end() && found->second.file->second.is_reliable;
}

void FileReferences::reopen_files(SavePurpose purpose) {
  purpose_ = purpose;
  trouble_.clear();
  close_files();
  close_unused_files();
  for (auto& [path, file] : files_) {
    const std::optional<FileStamp> before = file.stamp;
    open(path, file);
    if (before && before == file.stamp) continue;
    std::erase_if(references_, [&changed = file](const auto& entry) {
      return &entry.second.file->second == &changed;
    });
  }
}

bool FileReferences::can_rely_on(const std::string& path) {
  const auto [file, is_new] = files_.try_emplace(path);
  if (is_new) open(path, file->second);
  return file->second.is_reliable;
}

std::optional<std::uint64_t> FileReferences::add(const Origin& origin) {
  if (!can_rely_on(origin.path)) return std::nullopt;
  const std::uint64_t offset = next_offset_;
  Reference& reference = references_[offset];
  reference.file = files_.find(origin.path);
  reference.offset = origin.offset;
  reference.checksums.resize(round_up(origin.device.size(), kPartBytes) / kPartBytes);
  next_offset_ += round_up(origin.device.size(), kReferenceAlignment);
  return offset;
}

bool FileReferences::confirm(std::uint64_t offset) {
  const Reference& reference = references_.at(offset);
  if (!reference.differs) return true;
  note_trouble(
      text("memory that was loaded from {} now differs from it", quote(reference.file->first)));
  remove(offset);
  return false;
}

void FileReferences::remove(std::uint64_t offset) { references_.erase(offset); }

SourcePlace FileReferences::locate(std::uint64_t offset) const {
  const Reference& reference = references_.at(offset);
  return {&reference.file->second.open->as_source(), reference.offset};
}

void FileReferences::close_unused_files() {
  std::set<const File*> used;
  for (const auto& [offset, reference] : references_) used.insert(&reference.file->second);
  std::erase_if(files_, [&](const auto& entry) { return !used.contains(&entry.second); });
}

void FileReferences::close_files() noexcept {
  for (auto& [path, file] : files_) file = {nullptr, file.stamp};
}

void FileReferences::put(std::uint64_t offset, std::span<const std::byte> source) {
  const auto entry = std::prev(references_.upper_bound(offset));
  Reference& reference = entry->second;
  thread_local std::vector<std::byte> in_file(kPartBytes);
  const auto compare = [&](std::span<const std::byte> part, std::uint64_t at) {
    if (reference.differs) return;
    if (!reference.file->second.open->read(std::span(in_file).first(part.size()),
                                           reference.offset + at) ||
        std::memcmp(in_file.data(), part.data(), part.size()) != 0)
      reference.differs = true;
    reference.checksums[at / kPartBytes] = XXH3_64bits(part.data(), part.size());
  };
  // Bytes that the file fails to give are copied like any that differ.
  if (failure_of([&] { for_each_part(source, offset - entry->first, compare); }))
    reference.differs = true;
}

void FileReferences::get(std::uint64_t offset, std::span<std::byte> target) {
  const auto entry = std::prev(references_.upper_bound(offset));
  const Reference& reference = entry->second;
  const std::string& path = reference.file->first;
  for_each_part(target, offset - entry->first, [&](std::span<std::byte> part, std::uint64_t at) {
    const auto is_right = [&] {
      return XXH3_64bits(part.data(), part.size()) == reference.checksums[at / kPartBytes];
    };
    if (reference.file->second.open->read(part, reference.offset + at) && is_right()) return;
    // The user may have put the original back under its name.
    if (!failure_of([&] { SourceFile(path).read(part, reference.offset + at); }) && is_right())
      return;
    throw Error(
        Errc::file_changed, path,
        text("{} no longer has the parked bytes at offset {}", quote(path), reference.offset + at),
        "All stays parked. Put the file's earlier contents back, and try again.");
  });
}

}  // namespace vramp::detail
