#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <system_error>
#include <vector>

#include "vramp/file.hpp"

namespace vramp {

namespace detail {
class BatchState;
}

struct BatchEntry {
  Opcode opcode = Opcode::read;
  File file;
  void* buffer = nullptr;
  std::size_t bytes = 0;
  std::uint64_t offset = 0;
  std::uint64_t cookie = 0;  ///< Any number; its event has it too.
};

struct BatchEvent {
  std::uint64_t cookie = 0;

  /// Complete, failed, canceled, or invalid for a wrong request.
  Status status = Status::invalid;

  /// If complete; fewer than were asked for where a read met the end of the file. Else 0.
  std::size_t bytes = 0;
  std::error_code error{};  ///< If failed or invalid.
};

/// Many transfers at once, in any order. Every entry gets exactly one event, and its buffer is not
/// touched once that is out. Move-only and thread-safe.
class Batch {
 public:
  /// `capacity` counts the entries whose events have not been taken. It is at least 1.
  explicit Batch(std::size_t capacity);
  Batch(Batch&& other) noexcept;
  Batch& operator=(Batch&& other) noexcept;

  /// Cancels, and returns once no buffer will be touched again.
  ~Batch();

  /// Throws Error (batch_full), and takes none, unless there is room for all.
  void submit(std::span<const BatchEntry> entries);

  /// Takes up to `most` events, once there are `least`, or no more can come, or after `timeout`.
  std::vector<BatchEvent> status(std::size_t least, std::size_t most = SIZE_MAX,
                                 std::optional<std::chrono::nanoseconds> timeout = {},
                                 const Deadline& deadline = {});

  /// Entries that have not started never do, and large ones stop between chunks. It does not wait,
  /// and later entries are not affected.
  void cancel();

  [[nodiscard]] detail::BatchState& state() const noexcept { return *state_; }

 private:
  std::shared_ptr<detail::BatchState> state_;
};

}  // namespace vramp
