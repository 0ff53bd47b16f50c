#pragma once

#include <memory>
#include <span>
#include <system_error>

#include "io/buffers.hpp"
#include "io/open_file.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {

/// One read or write, known to be well formed.
struct IoRequest {
  Opcode opcode = Opcode::read;
  std::shared_ptr<OpenFile> file;
  BufferExtent buffer;
  std::span<std::byte> memory;
  std::uint64_t offset = 0;

  /// Both throw Error for a wrong one. The second does not call the driver.
  static IoRequest of(const File& file, Opcode opcode, const void* buffer, std::size_t bytes,
                      std::uint64_t offset);
  static IoRequest checked(Opcode opcode, std::shared_ptr<OpenFile> file,
                           const BufferExtent& buffer, std::size_t buffer_offset, std::size_t bytes,
                           std::uint64_t offset);

  /// Whether one thread does it sooner than the pipeline's could start.
  [[nodiscard]] bool is_small() const noexcept {
    return memory.size() <= kPartBytes && file->gds() == nullptr;
  }
};

struct IoResult {
  std::size_t bytes = 0;
  std::exception_ptr failure{};
};

/// An OpError or an errno.
std::error_code io_code_of(const std::exception_ptr& failure) noexcept;

/// On the calling thread, by the file's engine.
std::size_t perform(const IoRequest& request, const TransferControl& control);

/// Small requests of one opcode and device, kBounceBytes at most in all, with one wait for the GPU.
void perform_small(std::span<const IoRequest> requests, std::span<IoResult> results,
                   const TransferControl& control) noexcept;
inline constexpr std::size_t kBounceBytes = 2 * kMiB;

}  // namespace vramp::detail
