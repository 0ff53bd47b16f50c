#include "vramp/shared_buffer.hpp"

#include "base/failure.hpp"
#include "base/text.hpp"
#include "ipc/publication.hpp"

namespace vramp {
namespace detail {

struct BufferState {
  std::shared_ptr<NamedObject> object;
  std::unique_ptr<Publication> publication{};
  std::unique_ptr<Subscription> subscription{};
  std::unique_ptr<LegacyMapping> mapping{};
  Device* device = nullptr;
  std::byte* data = nullptr;
  bool read_only = false;
};

namespace {

Traits buffer_traits(const ArrayType& type, Others others) {
  return {.kind = Kind::buffer, .type = type, .read_only = others == Others::read};
}

std::shared_ptr<BufferState> map_buffer(std::shared_ptr<NamedObject> object) {
  auto state = std::make_shared<BufferState>(BufferState{std::move(object)});
  const NamedObject& named = *state->object;
  state->device = &Device::open(named.record().device_uuid);
  if (named.payload()) {
    state->data = named.payload()->region.data();
  } else if (is_published_here(named.traits())) {
    state->data = reinterpret_cast<std::byte*>(named.traits().legacy.address);
  } else {
    state->subscription = std::make_unique<Subscription>(named);
    state->mapping = std::make_unique<LegacyMapping>(*state->device, named.traits().legacy.handle);
    state->data = state->mapping->start() + named.traits().legacy.offset;
  }
  return state;
}

}  // namespace
}  // namespace detail

SharedBuffer::SharedBuffer(std::shared_ptr<const detail::BufferState> state) noexcept
    : state_(std::move(state)) {}

SharedBuffer SharedBuffer::create(std::string_view name, Device& device, const ArrayType& type,
                                  Others others, const CreateOptions& options) {
  using namespace detail;
  const std::size_t bytes = bytes_of_array(type);
  return SharedBuffer(map_buffer(
      NamedObject::create(name, {buffer_traits(type, others), 0, &device, bytes}, options)));
}

SharedBuffer SharedBuffer::publish(std::string_view name, void* data, const ArrayType& type,
                                   Others others, const Deadline& deadline) {
  using namespace detail;
  const std::size_t bytes = bytes_of_array(type);
  auto publication = std::make_unique<Publication>();
  const LegacyExport exported = while_trying(text("cannot publish {}", quote(name)),
                                             [&] { return export_legacy_memory(data); });
  if (bytes > exported.bytes) {
    throw Error(
        Errc::invalid_argument, std::string(name),
        text("cannot publish {}: {} takes {} bytes, and the allocation has {} from there on",
             quote(name), to_string(type), bytes, exported.bytes));
  }
  Blueprint blueprint{buffer_traits(type, others), 0, exported.gpu, bytes};
  blueprint.traits.legacy = {.handle = exported.handle,
                             .offset = exported.offset,
                             .address = reinterpret_cast<std::uintptr_t>(data)};
  auto state = map_buffer(publication->offer(name, std::move(blueprint), deadline));
  state->publication = std::move(publication);
  return SharedBuffer(std::move(state));
}

SharedBuffer SharedBuffer::open(std::string_view name, const OpenOptions& options) {
  auto state = detail::map_buffer(detail::NamedObject::open(name, detail::Kind::buffer, options));
  state->read_only = state->object->traits().read_only;
  return SharedBuffer(std::move(state));
}

void* SharedBuffer::data() const noexcept { return state_->data; }
std::size_t SharedBuffer::bytes() const noexcept { return state_->object->record().bytes; }
const ArrayType& SharedBuffer::type() const noexcept { return state_->object->traits().type; }
Device& SharedBuffer::device() const noexcept { return *state_->device; }
bool SharedBuffer::read_only() const noexcept { return state_->read_only; }

}  // namespace vramp
