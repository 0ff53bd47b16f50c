#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "snapshot/guarded_file.hpp"
#include "snapshot/origins.hpp"
#include "snapshot/savings.hpp"
#include "transfer/host_bytes.hpp"

namespace vramp::detail {

/// The parts of a snapshot that are left in the files they came from. Each has an offset here, from
/// kFirstOffset on. A download to that offset stores nothing: it compares the bytes with the file,
/// and notes their checksums. An upload reads the file, and checks those. Callers serialize all but
/// get() and put().
class FileReferences final : public HostBytes {
 public:
  static constexpr std::uint64_t kFirstOffset = std::uint64_t{1} << 62U;

  /// Guards the files again, and removes the references to any that may have changed meanwhile.
  /// For a standalone image, no file is relied on until the next call.
  void reopen_files(SavePurpose purpose);

  /// Notes which of the open files have changed. Those go on being read, but are relied on for
  /// nothing more.
  void check_files();

  /// Opens and guards the file, unless that has been tried since reopen_files().
  bool can_rely_on(const std::string& path);

  /// Returns the new reference's offset, or nothing if the file cannot be relied on.
  std::optional<std::uint64_t> add(const Origin& origin);

  /// Call it after the download. If the bytes differed from the file's, it removes the reference.
  bool confirm(std::uint64_t offset);

  /// Whether the reference still exists, and its file can be relied on.
  [[nodiscard]] bool is_reliable(std::uint64_t offset) const;
  void remove(std::uint64_t offset);
  [[nodiscard]] SourcePlace locate(std::uint64_t offset) const;

  void close_unused_files();

  /// Nothing can be read until reopen_files(), and writers are no longer held up.
  void close_files() noexcept;

  /// The first reason since reopen_files() why bytes could not stay in their file, if there was
  /// one.
  [[nodiscard]] const std::string& trouble() const noexcept { return trouble_; }

  /// Throws Error (file_changed) if the file no longer has the bytes.
  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

 private:
  struct File {
    std::unique_ptr<GuardedFile> open;
    std::optional<FileStamp> stamp;
    bool is_reliable = false;
  };
  using Files = std::map<std::string, File>;

  struct Reference {
    Files::iterator file;
    std::uint64_t offset = 0;              ///< In the file.
    std::vector<std::uint64_t> checksums;  ///< One for each kPartBytes.
    std::atomic<bool> differs{false};
  };

  void open(const std::string& path, File& file);
  void note_trouble(const std::string& trouble);

  Files files_;
  std::map<std::uint64_t, Reference> references_;
  std::uint64_t next_offset_ = kFirstOffset;
  SavePurpose purpose_ = SavePurpose::parking;
  std::string trouble_;
};

}  // namespace vramp::detail
