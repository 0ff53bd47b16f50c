#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <span>

#include "base/descriptor.hpp"
#include "base/fields.hpp"

namespace vramp::detail {

/// O_DIRECT reads start, end and land on multiples of this, which suits every disk.
inline constexpr std::size_t kDiskBlock = 4096;

/// What changes when a file is replaced or written to.
struct FileStamp {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t bytes = 0;
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0;  ///< ctime, which `touch` and `cp -p` cannot set back.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.device), field(2, self.inode), field(3, self.bytes),
                      field(4, self.modified_ns), field(5, self.changed_ns));
  }

  friend bool operator==(const FileStamp&, const FileStamp&) = default;
};

/// As the open file is now. `path` names it in an error.
FileStamp stamp_of(const Descriptor& file, const std::filesystem::path& path);

/// Throws Error (invalid_argument) for a path that the system would silently cut short.
void require_no_nul(const std::filesystem::path& path);

/// As any process can find it; empty stays empty. Throws Error unless it is a folder.
std::string existing_folder(const std::filesystem::path& folder);

/// A regular file, open for reading through the page cache or around it. Thread-safe.
class SourceFile {
 public:
  /// Throws Error for a missing file, a dangling link, or anything but a regular file.
  explicit SourceFile(std::filesystem::path path);

  /// `file` is regular, and open without O_DIRECT. `path` only names it.
  SourceFile(std::filesystem::path path, Descriptor file);
  SourceFile(const SourceFile&) = delete;
  SourceFile& operator=(const SourceFile&) = delete;
  ~SourceFile();

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }

  /// As it was when opened.
  [[nodiscard]] const FileStamp& stamp() const noexcept { return stamp_; }

  /// Fills `target`, through the page cache. Throws Error (file_changed) if the file ends first.
  void read(std::span<std::byte> target, std::uint64_t offset) const;
  [[nodiscard]] std::string read_text(std::uint64_t offset, std::size_t bytes) const;

  /// One O_DIRECT read of whole blocks; returns how many bytes came, which is 0 if it was refused.
  std::size_t read_direct(std::span<std::byte> blocks, std::uint64_t offset) const;

  /// Lets a forked child read it too.
  void keep_across_fork() { file_.keep_across_fork(); }

  [[nodiscard]] int descriptor() const noexcept { return file_.get(); }

  /// The same file opened with O_DIRECT; -1 once the file system has refused that.
  [[nodiscard]] int direct_descriptor() const;

  /// Whether most of the range is in the page cache, by a sample; true if there is no way to tell.
  [[nodiscard]] bool is_cached(std::uint64_t offset, std::size_t bytes) const;

  /// Throws Error (file_changed) if the file has been written to since it was opened.
  void require_unchanged() const;

 private:
  void map_for_mincore() const;
  [[nodiscard]] bool is_page_cached(std::uint64_t page) const;

  std::filesystem::path path_;
  Descriptor file_;
  FileStamp stamp_;

  mutable std::once_flag direct_opened_;
  mutable Descriptor direct_;
  mutable std::atomic<bool> direct_refused_{false};

  mutable std::once_flag mapped_;
  mutable std::span<std::byte> mapping_;  // Never touched; empty where mincore() is of no use.
};

}  // namespace vramp::detail
