#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "vramp/sharing.hpp"
#include "vramp/stream.hpp"

// A channel is a ring of slots on one device, with one writer and up to 63 readers. Both borrow
// slots and work in them. The stream given to a borrow is the one on which the slot is used, and
// must last until it is given back; with none, the caller's use is over by then. A stream of a GPU
// pins a channel on the host, so that kernels can use its slots.

namespace vramp {

namespace detail {
class ReaderState;
class WriterState;
}  // namespace detail

struct ChannelOptions {
  std::size_t slots = 4;  ///< Up to 4,096; at least 2 for `latest`.
  ChannelMode mode = ChannelMode::queue;

  /// Publishing does not wait for the writer's stream; the readers' streams do. Nor does releasing
  /// wait for a reader's.
  bool stream_ordered = false;
  Lifetime lifetime = Lifetime::last_user;
  WaitMode wait_mode = WaitMode::sleep;
  Deadline deadline{};
};

struct MessageInfo {
  std::size_t bytes = 0;
  std::uint64_t sequence = 0;          ///< From 1, and it goes on with the next writer.
  std::uint64_t missed = 0;            ///< Between this reader's last message and this one.
  Deadline::Clock::time_point time{};  ///< When it was published.
};

/// A slot that the writer has. Unless published, it goes back at destruction. Move-only.
class Draft {
 public:
  Draft(Draft&& other) noexcept = default;
  Draft& operator=(Draft&& other) noexcept;
  ~Draft();

  /// A device address, 256-byte aligned. The slot holds whatever it last did.
  [[nodiscard]] void* data() const noexcept { return data_; }

  /// Makes its first `bytes` a message, once the stream's work has finished. Returns the sequence
  /// number. If it throws, nothing is published and the slot is still here.
  std::uint64_t publish(std::size_t bytes, const Deadline& deadline = {});

 private:
  friend class ChannelWriter;
  Draft(std::shared_ptr<detail::WriterState> writer, void* data) noexcept;

  std::shared_ptr<detail::WriterState> writer_;
  void* data_;
};

/// A message that a reader has, until release() or destruction. Move-only.
class Delivery {
 public:
  Delivery(Delivery&& other) noexcept = default;
  Delivery& operator=(Delivery&& other) noexcept;
  ~Delivery();

  [[nodiscard]] const void* data() const noexcept { return data_; }
  [[nodiscard]] const MessageInfo& info() const noexcept { return info_; }

  /// Gives the slot back, after the stream's work. On a stream-ordered channel it throws Error
  /// (peer_died), with the slot given back, if the writer died before the message was whole.
  void release(const Deadline& deadline = {});

 private:
  friend class detail::ReaderState;
  Delivery() = default;

  std::shared_ptr<detail::ReaderState> reader_;
  const void* data_ = nullptr;
  MessageInfo info_;
  std::size_t slot_ = 0;
  StreamView stream_;
};

/// A handle, and thread-safe. It stops being the writer when its copies and its Draft have gone.
class ChannelWriter {
 public:
  /// Makes the channel, or takes over one of the same kind that has no writer.
  static ChannelWriter create(std::string_view name, Device& device, const ArrayType& slot,
                              const ChannelOptions& options = {});

  /// One at a time. If it would wait and the last reader has gone, it throws Error (peer_died,
  /// peer_closed), once; the next call waits for a new reader.
  Draft borrow(StreamView stream = {}, const Deadline& deadline = {});
  std::optional<Draft> try_borrow(StreamView stream = {});

  /// Borrows, copies from any GPU's or the host's memory, and publishes. It waits for no stream.
  std::uint64_t write(const void* source, std::size_t bytes, const Deadline& deadline = {});

  [[nodiscard]] std::size_t readers() const;
  void await_readers(std::size_t count, const Deadline& deadline = {});

  /// For poll(): readable while borrow() would not wait. It stays this object's.
  [[nodiscard]] int descriptor();

  [[nodiscard]] std::size_t slot_bytes() const noexcept;
  [[nodiscard]] detail::WriterState& state() const noexcept { return *state_; }
  explicit ChannelWriter(std::shared_ptr<detail::WriterState> state) noexcept;

 private:
  std::shared_ptr<detail::WriterState> state_;
};

/// A handle, and thread-safe. It stops being a reader when its copies and Deliveries have gone.
class ChannelReader {
 public:
  static ChannelReader open(std::string_view name, const OpenOptions& options = {},
                            WaitMode wait_mode = WaitMode::sleep);

  /// If it would wait and the writer has gone, it throws Error (peer_died, peer_closed), once; the
  /// next call waits for a new writer.
  Delivery borrow(StreamView stream = {}, const Deadline& deadline = {});
  std::optional<Delivery> try_borrow(StreamView stream = {});

  /// Borrows, copies to any GPU's or the host's memory, and releases. A message of more than
  /// `capacity` bytes is an error, and stays.
  MessageInfo read(void* target, std::size_t capacity, const Deadline& deadline = {});

  /// For poll(): readable while borrow() would not wait for the writer. It stays this object's.
  [[nodiscard]] int descriptor();

  [[nodiscard]] const ArrayType& slot_type() const noexcept;
  [[nodiscard]] std::size_t slot_bytes() const noexcept;
  [[nodiscard]] Device& device() const noexcept;
  [[nodiscard]] detail::ReaderState& state() const noexcept { return *state_; }

 private:
  explicit ChannelReader(std::shared_ptr<detail::ReaderState> state) noexcept;

  std::shared_ptr<detail::ReaderState> state_;
};

}  // namespace vramp
