#pragma once

#include "ipc/readiness.hpp"
#include "ipc/slot_copier.hpp"

namespace vramp::detail {

/// The inside of a ChannelWriter.
class WriterState {
 public:
  /// Throws Error (already_exists) if another is still the writer after `patience`.
  WriterState(const std::shared_ptr<NamedObject>& channel, WaitMode wait_mode,
              std::chrono::nanoseconds patience, const Deadline& deadline);

  /// The draft's memory. Without a deadline it does not wait, and may give null.
  std::byte* borrow(StreamView stream, const Deadline* deadline);

  /// One of these follows each borrow.
  std::uint64_t publish(std::size_t bytes, const Deadline& deadline);
  void abandon() noexcept;

  /// Throws Error (too_large).
  void require_fit(std::size_t bytes) const;

  const Ring ring;

 private:
  [[nodiscard]] std::optional<std::size_t> free_slot() const noexcept;
  [[nodiscard]] std::optional<std::size_t> unheld_slot() const noexcept;
  [[nodiscard]] bool is_deserted() const noexcept;
  std::optional<std::size_t> await_slot(const Deadline* deadline);
  void end_draft() noexcept;

  Peer peer_;
  Waiting waiting_;
  std::uint64_t term_ = 0;
  std::atomic<std::uint64_t> last_{0};  // The last sequence number.
  mutable std::atomic<std::uint64_t> floor_{0};
  std::atomic<std::uint64_t> seen_departures_{0};

  std::atomic<bool> drafting_{false};  // Whoever sets it owns the next three.
  std::size_t slot_ = 0;
  StreamView stream_;
  Device* stream_device_ = nullptr;

 public:
  SlotCopier copier;
  Readiness readiness;
};

}  // namespace vramp::detail
