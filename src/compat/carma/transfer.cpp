#include "compat/carma/transfer.hpp"

#include "base/failure.hpp"
#include "base/text.hpp"
#include "ipc/writer_state.hpp"

namespace vramp::compat {

using namespace detail;

std::shared_ptr<Transfer> Transfer::create(const std::string& name, std::size_t bytes,
                                           bool is_board) {
  Blueprint blueprint =
      Ring::blueprint(Device::open("host"), {DType::u8, {static_cast<std::int64_t>(bytes)}},
                      {.slots = 3, .mode = ChannelMode::latest});
  blueprint.traits.is_board = is_board;
  return std::make_shared<Transfer>(NamedObject::create(name, blueprint, {}));
}

Transfer::Transfer(std::shared_ptr<NamedObject> channel)
    : channel_(std::move(channel)),
      reader_(std::make_shared<ReaderState>(channel_, WaitMode::sleep, Deadline())),
      seen_deaths_(channel_->control().deaths) {}

void Transfer::write(const void* source, std::size_t bytes) {
  ChannelWriter writer(std::make_shared<WriterState>(channel_, WaitMode::sleep,
                                                     std::chrono::nanoseconds::max(), Deadline()));
  const auto failure = failure_of([&] { writer.write(source, bytes); });
  writer = ChannelWriter(nullptr);  // Not while unwinding, which would count as a death.
  if (failure) std::rethrow_exception(failure);
}

std::size_t Transfer::content_bytes() const noexcept {
  const Ring& ring = reader_->ring;
  for (;;) {
    const std::uint64_t newest = ring.body.newest;
    const std::size_t bytes = ring.headers[newest % kMostSlots].bytes;
    if (newest == ring.body.newest) return bytes;
  }
}

void Transfer::await_write() {
  const Ring& ring = reader_->ring;
  const auto is_written = [&] {
    reading_.assume_held();
    return ring.body.newest / kMostSlots > last_read_;
  };
  ring.for_readers().await(
      [&] {
        return is_written() || channel_->is_withdrawn() || ring.control.deaths != seen_deaths_;
      },
      {WaitMode::sleep, channel_->title()}, {});
  if (is_written()) return;
  if (channel_->is_withdrawn())
    throw Error(Errc::canceled, channel_->name(), text("{} has been freed", channel_->title()));
  seen_deaths_ = ring.control.deaths;
  throw Error(Errc::peer_died, channel_->name(), text("a peer of {} died", channel_->title()));
}

void Transfer::read(void* target, std::size_t capacity) {
  const MutexLock lock(reading_);
  if (channel_->traits().is_board) await_write();
  if (reader_->ring.body.newest == 0) return;
  reader_->rewind();
  last_read_ = reader_->read(target, capacity, {}).sequence;
}

}  // namespace vramp::compat
