#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "base/descriptor.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// Before NVIDIA's library starts: its most threads, and the staging buffers without which a full
/// batch never ends. It does nothing if that library is missing.
void tune_nvidias_library();

/// One file and one buffer on a GPU, through any libcufile. Each byte of the file belongs at the
/// same offset of the buffer. Failures throw Error.
class CufileClient {
 public:
  enum class Registration { none, buffer };

  /// `library` is a handle for dlsym.
  CufileClient(void* library, Device& gpu, Descriptor file, std::span<std::byte> buffer,
               Registration registration);
  CufileClient(const CufileClient&) = delete;
  CufileClient& operator=(const CufileClient&) = delete;
  ~CufileClient();

  /// These two are thread-safe.
  void read(std::uint64_t offset, std::size_t bytes) const;
  void write(std::uint64_t offset, std::size_t bytes) const;

  /// Submits them, 128 at most, and takes all their events.
  void read_batch(std::span<const std::uint64_t> offsets, std::size_t bytes);

  void sync() const;

 private:
  struct Functions;

  std::unique_ptr<const Functions> cufile_;
  Device& gpu_;
  Descriptor file_;
  std::span<std::byte> buffer_;
  Registration registration_;
  void* handle_ = nullptr;
  void* batch_ = nullptr;
};

}  // namespace vramp::detail
