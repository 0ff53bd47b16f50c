#pragma once

#include <mutex>
#include <optional>
#include <shared_mutex>

#include "device/gds.hpp"
#include "transfer/host_bytes.hpp"
#include "transfer/source_file.hpp"
#include "vramp/file.hpp"

namespace vramp::detail {

/// Never `automatic`.
Engine chosen_engine(Engine engine);

/// The inside of a File, and the host's side of its transfers. Thread-safe.
class OpenFile final : public HostBytes {
 public:
  /// `fd` stays the caller's.
  OpenFile(int fd, std::string name, Engine engine);

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] std::uint64_t size() const;
  void sync() const;

  /// Throws Error (invalid_file_open_flag, invalid_value, forked).
  void require_fit_for(Opcode opcode, std::uint64_t offset, std::size_t bytes) const;

  /// Through the page cache. The count is short only at the end of the file.
  [[nodiscard]] std::size_t read_some(std::span<std::byte> target, std::uint64_t offset) const;
  void get(std::uint64_t offset, std::span<std::byte> target) override;

  /// With O_DIRECT, whole blocks go around the page cache. The rest goes through it, where the
  /// kernel keeps the neighbouring bytes and the length right.
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

  [[nodiscard]] bool waits_for_disk() const noexcept override { return static_cast<bool>(direct_); }

  /// For large reads.
  const SourceFile& source();

  /// Null under vramp's engine.
  [[nodiscard]] const GdsFile* gds() const noexcept { return gds_ ? &*gds_ : nullptr; }

 private:
  void write_buffered(std::span<const std::byte> source, std::uint64_t offset);
  void write_blocks(std::span<const std::byte> source, std::uint64_t offset);

  std::string name_;
  int access_ = 0;
  ForkGuard guard_;
  Descriptor buffered_;
  Descriptor direct_;
  std::shared_mutex* writing_ = nullptr;  // Direct writes share it.
  std::once_flag has_source_;
  std::optional<SourceFile> source_;
  std::optional<GdsFile> gds_;
};

}  // namespace vramp::detail
