#include "vramp/channel.hpp"

#include "base/text.hpp"
#include "ipc/reader_state.hpp"
#include "ipc/writer_state.hpp"

namespace vramp {
namespace {

Error given_back_already() {
  return {Errc::invalid_argument, "channel", "that slot has been given back already"};
}

}  // namespace

Draft::Draft(std::shared_ptr<detail::WriterState> writer, void* data) noexcept
    : writer_(std::move(writer)), data_(data) {}

Draft& Draft::operator=(Draft&& other) noexcept {
  const Draft old(std::move(*this));
  writer_ = std::move(other.writer_);
  data_ = other.data_;
  return *this;
}

Draft::~Draft() {
  if (writer_) writer_->abandon();
}

std::uint64_t Draft::publish(std::size_t bytes, const Deadline& deadline) {
  if (!writer_) throw given_back_already();
  const std::uint64_t sequence = writer_->publish(bytes, deadline);
  writer_ = nullptr;
  return sequence;
}

Delivery& Delivery::operator=(Delivery&& other) noexcept {
  const Delivery old(std::move(*this));
  reader_ = std::move(other.reader_);
  data_ = other.data_;
  info_ = other.info_;
  slot_ = other.slot_;
  stream_ = other.stream_;
  return *this;
}

Delivery::~Delivery() {
  if (reader_) reader_->release_anyhow(*this);
}

void Delivery::release(const Deadline& deadline) {
  if (!reader_) throw given_back_already();
  const bool is_whole = reader_->release(*this, deadline);
  const auto reader = std::move(reader_);
  if (!is_whole) throw reader->torn(*this);
}

ChannelWriter::ChannelWriter(std::shared_ptr<detail::WriterState> state) noexcept
    : state_(std::move(state)) {}

ChannelWriter ChannelWriter::create(std::string_view name, Device& device, const ArrayType& slot,
                                    const ChannelOptions& options) {
  using namespace detail;
  // A peer that is clearing up after the last writer has its lock for a moment.
  constexpr std::chrono::milliseconds kPatience(250);
  return ChannelWriter(std::make_shared<WriterState>(
      NamedObject::create(name, Ring::blueprint(device, slot, options),
                          {options.lifetime, true, options.deadline}),
      options.wait_mode, kPatience, options.deadline));
}

Draft ChannelWriter::borrow(StreamView stream, const Deadline& deadline) {
  return {state_, state_->borrow(stream, &deadline)};
}

std::optional<Draft> ChannelWriter::try_borrow(StreamView stream) {
  void* const data = state_->borrow(stream, nullptr);
  return data != nullptr ? std::optional(Draft(state_, data)) : std::nullopt;
}

std::uint64_t ChannelWriter::write(const void* source, std::size_t bytes,
                                   const Deadline& deadline) {
  state_->require_fit(bytes);
  Draft draft = borrow({}, deadline);
  state_->copier.copy_in(draft.data(), source, bytes);
  return draft.publish(bytes);
}

std::size_t ChannelWriter::readers() const {
  state_->ring.object.require_own();
  return static_cast<std::size_t>(__builtin_popcountll(state_->ring.readers()));
}

void ChannelWriter::await_readers(std::size_t count, const Deadline& deadline) {
  const std::string subject = detail::text("the readers of {}", state_->ring.object.title());
  state_->ring.for_writer().await([&] { return readers() >= count; }, {WaitMode::sleep, subject},
                                  deadline);
}

int ChannelWriter::descriptor() { return state_->readiness.descriptor(); }
std::size_t ChannelWriter::slot_bytes() const noexcept { return state_->ring.slot_bytes; }

ChannelReader::ChannelReader(std::shared_ptr<detail::ReaderState> state) noexcept
    : state_(std::move(state)) {}

ChannelReader ChannelReader::open(std::string_view name, const OpenOptions& options,
                                  WaitMode wait_mode) {
  using namespace detail;
  return ChannelReader(std::make_shared<ReaderState>(
      NamedObject::open(name, Kind::channel, options), wait_mode, options.deadline));
}

Delivery ChannelReader::borrow(StreamView stream, const Deadline& deadline) {
  return state_->borrow(stream, deadline);
}

std::optional<Delivery> ChannelReader::try_borrow(StreamView stream) {
  return state_->try_borrow(stream);
}

MessageInfo ChannelReader::read(void* target, std::size_t capacity, const Deadline& deadline) {
  return state_->read(target, capacity, deadline);
}

int ChannelReader::descriptor() { return state_->readiness.descriptor(); }
const ArrayType& ChannelReader::slot_type() const noexcept {
  return state_->ring.object.traits().type;
}
std::size_t ChannelReader::slot_bytes() const noexcept { return state_->ring.slot_bytes; }
Device& ChannelReader::device() const noexcept { return state_->ring.device; }

}  // namespace vramp
