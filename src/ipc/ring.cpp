#include "ipc/ring.hpp"

#include "base/sizes.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

std::size_t slot_stride(std::size_t bytes) {
  return round_up(std::max<std::size_t>(bytes, 1), 256);
}
std::size_t ring_body_bytes(std::size_t slots) {
  return sizeof(RingBody) + (slots * sizeof(SlotHeader));
}

Region& slots_of(const NamedObject& channel) {
  const Traits& traits = channel.traits();
  if (channel.payload() && traits.count > 0 && traits.count <= kMostSlots &&
      traits.count * slot_stride(bytes_of_array(traits.type)) <= channel.payload()->region.size())
    return channel.payload()->region;
  throw Error(Errc::keeper_failure, channel.name(), text("{} is malformed", channel.title()));
}

}  // namespace

void Departures::note(Departure departure) noexcept {
  const std::uint64_t died = departure == Departure::died ? 1 : 0;
  for (std::uint64_t last = word;
       !word.compare_exchange_weak(last, (last & ~std::uint64_t{1}) + kOne + (3 * died));) {
  }
}

Blueprint Ring::blueprint(Device& device, const ArrayType& slot, const ChannelOptions& options) {
  const std::size_t fewest = options.mode == ChannelMode::queue ? 1 : 2;
  if (options.slots < fewest || options.slots > kMostSlots) {
    throw Error(
        Errc::invalid_argument, "channel",
        text("such a channel has {} to {} slots, not {}", fewest, kMostSlots, options.slots));
  }
  // GCC 12 destroys a nested aggregate twice if a later initializer throws.
  const std::size_t bytes = options.slots * slot_stride(bytes_of_array(slot));
  return {{.kind = Kind::channel,
           .type = slot,
           .count = options.slots,
           .mode = options.mode,
           .stream_ordered = options.stream_ordered},
          ring_body_bytes(options.slots),
          &device,
          bytes};
}

Ring::Ring(NamedObject& channel)
    : object(channel),
      control(channel.control()),
      device(slots_of(channel).device()),
      slot_bytes(bytes_of_array(channel.traits().type)),
      is_queue(channel.traits().mode == ChannelMode::queue),
      is_stream_ordered(channel.traits().stream_ordered),
      body(channel.body<RingBody>(ring_body_bytes(channel.traits().count))),
      headers(reinterpret_cast<SlotHeader*>(&body + 1), channel.traits().count),
      data_(slots_of(channel).data()),
      stride_(slot_stride(slot_bytes)) {}

std::optional<std::uint64_t> Ring::least_progress() const noexcept {
  std::optional<std::uint64_t> least;
  for_each_peer_slot(readers(), [&](std::size_t index) {
    least = std::min(least.value_or(UINT64_MAX), control.peer_slots[index].progress.load());
  });
  return least;
}

// A new reader takes its peer slot and then reads the floor. So either it sees the raised floor, or
// the second look sees it.
std::uint64_t Ring::raise_floor() const noexcept {
  const std::uint64_t floor = raise_to(body.floor, least_progress().value_or(0));
  return std::min(floor, least_progress().value_or(floor));
}

Device& Ring::prepare_for(StreamView stream) const {
  const bool on_gpu = device.kind() == DeviceKind::cuda;
  Device& user = device_of(stream, on_gpu ? &device : nullptr);
  if (on_gpu && &user != &device) {
    throw Error(
        Errc::invalid_argument, object.name(),
        text("{} is on {}, and the stream on {}", object.title(), device.name(), user.name()));
  }
  object.payload()->prepare_for(user);
  return user;
}

void Ring::clear_up(std::size_t peer_slot, Departure departure) const noexcept {
  if (peer_slot != 0) {
    if (is_queue) std::ignore = raise_floor();
    body.readers.note(departure);
    return;
  }
  const std::uint64_t reached = writer().reached;
  for (SlotHeader& header : headers) {
    if (header.signal > reached) header.torn = 1;
  }
  body.writers.note(departure);
}

Error Ring::departure_of(std::string_view who, bool died) const {
  return {died ? Errc::peer_died : Errc::peer_closed, object.name(),
          text("{} of {} {}", who, object.title(), died ? "died" : "has closed it"),
          "Asking again waits for a new one."};
}

}  // namespace vramp::detail
