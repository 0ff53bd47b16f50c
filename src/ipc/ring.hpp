#pragma once

#include <span>

#include "ipc/peer.hpp"
#include "vramp/channel.hpp"

// A channel's shared words, and what both ends do with them.
//
// The writer has peer slot 0, whose `progress` is one more than its term. In a queue, message n is
// in slot n % slots, and a reader's `progress` is the last message that it is done with. For the
// latest, `newest` names the slot, and a reader's `progress` is one more than the slot that it
// holds, or 0.

namespace vramp::detail {

inline constexpr std::uint64_t kWritersPeerSlot = 1;
inline constexpr std::uint64_t kReadersPeerSlots = ~kWritersPeerSlot;
inline constexpr std::size_t kMostSlots = 4096;

/// `sequence` is stored last.
struct alignas(kApart) SlotHeader {
  SharedWord sequence;
  SharedWord bytes;
  SharedWord time;
  SharedWord signal;  ///< It is whole once the writer's peer slot has reached this,
  SharedWord torn;    ///< unless this is set.
  SharedWord term;    ///< The writers' departures, when its writer came.
};

/// From the top: a count of departures, one of deaths, and whether the last was a death.
struct Departures {
  static constexpr std::uint64_t kOne = std::uint64_t{1} << 32U;
  SharedWord word;

  void note(Departure departure) noexcept;

  /// A value that has seen all but the last.
  static std::uint64_t before_last(std::uint64_t value) noexcept {
    return value == 0 ? 0 : value - kOne - (2 * (value % 2));
  }
  static bool has_death(std::uint64_t seen, std::uint64_t now) noexcept {
    return seen % kOne / 2 != now % kOne / 2;
  }
};

struct RingBody {
  alignas(kApart) SharedWord newest;  ///< Its sequence times kMostSlots, plus its slot.
  alignas(kApart) SharedWord floor;   ///< In a queue, new readers start after this message.
  alignas(kApart) Departures writers;
  Departures readers;
};

/// A view, which is valid for as long as the object.
class Ring {
 public:
  /// Throws Error (invalid_argument).
  static Blueprint blueprint(Device& device, const ArrayType& slot, const ChannelOptions& options);
  explicit Ring(NamedObject& channel);

  [[nodiscard]] std::byte* data_of(std::size_t slot) const noexcept {
    return data_ + (slot * stride_);
  }
  [[nodiscard]] PeerSlot& writer() const noexcept { return control.peer_slots[0]; }
  [[nodiscard]] bool has_writer() const noexcept {
    return (control.occupied & kWritersPeerSlot) != 0;
  }
  [[nodiscard]] std::uint64_t readers() const noexcept {
    return control.occupied & kReadersPeerSlots;
  }
  [[nodiscard]] Bell& for_readers() const noexcept { return control.bells[0]; }
  [[nodiscard]] Bell& for_writer() const noexcept { return control.bells[1]; }

  /// Whether the writer's work on it is over, for good or ill.
  [[nodiscard]] bool is_settled(const SlotHeader& header) const noexcept {
    return header.signal == 0 || writer().reached >= header.signal || header.torn != 0;
  }

  /// The last message of a queue that no present or later reader needs.
  [[nodiscard]] std::uint64_t raise_floor() const noexcept;

  /// The device of `stream`, with the slots usable there. Throws Error (invalid_argument).
  [[nodiscard]] Device& prepare_for(StreamView stream) const;

  void clear_up(std::size_t peer_slot, Departure departure) const noexcept;

  /// "the writer of channel 'frames' died".
  [[nodiscard]] Error departure_of(std::string_view who, bool died) const;

  NamedObject& object;
  Control& control;
  Device& device;
  std::size_t slot_bytes;
  bool is_queue;
  bool is_stream_ordered;
  RingBody& body;
  std::span<SlotHeader> headers;

 private:
  [[nodiscard]] std::optional<std::uint64_t> least_progress() const noexcept;

  std::byte* data_;
  std::size_t stride_;
};

}  // namespace vramp::detail
