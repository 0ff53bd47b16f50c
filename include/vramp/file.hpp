#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <future>
#include <memory>

#include "vramp/deadline.hpp"
#include "vramp/op_error.hpp"
#include "vramp/stream.hpp"

namespace vramp {

namespace detail {
class OpenFile;
}

enum class Engine {
  automatic,  ///< What VRAMP_ENGINE says; by default vramp's.
  vramp,      ///< Through pinned host memory, on any file system.
  gds,        ///< NVIDIA's GPUDirect Storage, through its libcufile.
};

enum class OpenMode {
  read,
  write,   ///< Made or emptied. It can be read too.
  update,  ///< Read and written; made if it is missing.
};

struct FileOptions {
  OpenMode mode = OpenMode::read;
  bool direct = false;  ///< Writes go around the page cache, as with O_DIRECT.
  Engine engine = Engine::automatic;
};

/// A regular file, for moving bytes to and from a GPU's or the host's memory, at any offset, size
/// and alignment. A cheap handle; transfers under way keep the file open. Thread-safe.
///
/// Each transfer gives the count of bytes, which is short only for a read that meets the end of the
/// file. It throws Error with an OpError for a wrong request, or with an errno; its target then
/// holds a mix of old and new. However it ends, its buffer is not touched afterwards. Only the
/// calls that take a stream are ordered with any.
class File {
 public:
  static File open(const std::filesystem::path& path, const FileOptions& options = {});

  /// `fd` stays the caller's, who may close it at once. Its flags count, O_DIRECT too.
  static File from_descriptor(int fd, Engine engine = Engine::automatic);

  // NOLINTBEGIN(modernize-use-nodiscard): a write is whole or throws.
  std::size_t read(void* buffer, std::size_t bytes, std::uint64_t offset = 0,
                   const Deadline& deadline = {}) const;
  std::size_t write(const void* buffer, std::size_t bytes, std::uint64_t offset = 0,
                    const Deadline& deadline = {}) const;

  // These four throw at once for a wrong request. The buffer must last until the future is ready.
  // Those that have not finished when the process exits are abandoned.

  std::future<std::size_t> read_async(void* buffer, std::size_t bytes,
                                      std::uint64_t offset = 0) const;
  std::future<std::size_t> write_async(const void* buffer, std::size_t bytes,
                                       std::uint64_t offset = 0) const;

  /// After the work that `stream` has now, and before any that it gets later, even if it fails.
  /// Neither the caller nor other streams wait. A stream that is being captured is refused.
  std::future<std::size_t> read_async(StreamView stream, void* buffer, std::size_t bytes,
                                      std::uint64_t offset = 0) const;
  std::future<std::size_t> write_async(StreamView stream, const void* buffer, std::size_t bytes,
                                       std::uint64_t offset = 0) const;
  // NOLINTEND(modernize-use-nodiscard)

  [[nodiscard]] std::uint64_t size() const;
  [[nodiscard]] Engine engine() const noexcept;

  /// Returns when what has been written is on the disk.
  void sync() const;

  [[nodiscard]] const std::shared_ptr<detail::OpenFile>& state() const noexcept { return file_; }

 private:
  explicit File(std::shared_ptr<detail::OpenFile> file) noexcept : file_(std::move(file)) {}

  std::shared_ptr<detail::OpenFile> file_;
};

/// No transfer needs it. One that starts at `buffer` is then refused if it passes `bytes`, and the
/// engine gds can pin the memory. Throws Error (memory_already_registered,
/// cuda_pointer_range_error, invalid_value).
void register_buffer(const void* buffer, std::size_t bytes, Engine engine = Engine::automatic);

/// Throws Error (memory_not_registered).
void deregister_buffer(const void* buffer);

}  // namespace vramp
