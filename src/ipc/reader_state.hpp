#pragma once

#include <vector>

#include "base/mutex.hpp"
#include "ipc/readiness.hpp"
#include "ipc/slot_copier.hpp"

namespace vramp::detail {

/// The inside of a ChannelReader.
class ReaderState : public std::enable_shared_from_this<ReaderState> {
 public:
  ReaderState(const std::shared_ptr<NamedObject>& channel, WaitMode wait_mode,
              const Deadline& deadline);

  Delivery borrow(StreamView stream, const Deadline& deadline, std::size_t capacity = SIZE_MAX);

  /// It waits for no new message, but may for the streams' work on one that is there.
  std::optional<Delivery> try_borrow(StreamView stream);

  /// Returns whether the message was whole. If it throws, the reader still has it.
  bool release(const Delivery& delivery, const Deadline& deadline);
  void release_anyhow(const Delivery& delivery) noexcept;

  MessageInfo read(void* target, std::size_t capacity, const Deadline& deadline);

  /// For the latest: the next borrow gives the newest message, even if the last one did.
  void rewind() noexcept { last_ = 0; }

  [[nodiscard]] Error torn(const Delivery& delivery) const;

  const Ring ring;

 private:
  [[nodiscard]] bool has_message() const noexcept;
  [[nodiscard]] bool has_news() const noexcept;
  void await_news(const Deadline& deadline) const;
  void report_departure();
  void prepare_to_borrow(StreamView stream) const;
  void require_no_hold() const;

  std::optional<Delivery> take(StreamView stream, const Deadline& deadline, std::size_t capacity);

  std::optional<Delivery> take_next(StreamView stream, const Deadline& deadline,
                                    std::size_t capacity);
  std::optional<Delivery> take_newest(StreamView stream, const Deadline& deadline,
                                      std::size_t capacity);
  std::optional<Delivery> deliver(std::size_t slot, StreamView stream, std::size_t capacity)
      REQUIRES(mutex_);

  void await_settled(const SlotHeader& header, const Deadline& deadline) const;
  void await_own_releases(const Deadline& deadline) const;
  void give_back(std::uint64_t sequence, StreamView stream) REQUIRES(mutex_);

  Peer peer_;
  Waiting waiting_;
  std::atomic<std::uint64_t> last_{0};  // The last message that was taken or skipped.
  std::atomic<std::uint64_t> seen_departures_{0};

  Mutex mutex_;
  std::uint64_t delivered_ GUARDED_BY(mutex_) = 0;  // The last that the program got.
  std::atomic<std::uint64_t> released_{0};  // What `progress` is, or will be once streams have run.
  std::atomic<bool> holding_{false};        // For the latest.
  std::vector<bool> released_early_ GUARDED_BY(mutex_);  // By slot.

 public:
  SlotCopier copier;
  Readiness readiness;
};

}  // namespace vramp::detail
