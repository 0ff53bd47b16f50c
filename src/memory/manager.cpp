#include "vramp/manager.hpp"

#include "base/sizes.hpp"
#include "memory/allocator.hpp"
#include "memory/reserved_bytes.hpp"

namespace vramp {
namespace detail {
namespace {

// Making one is a call into libstdc++.
const std::error_code no_error;

// The fast path: one uncontended lock, on memory that no other stream touches. Whatever it cannot
// do at once, it leaves to the allocator.

std::unique_lock<SpinLock> try_to_enter(const Allocator& allocator, StreamView stream,
                                        StreamHeap*& heap) {
  if (stream.state() == nullptr) return {};
  const auto* own = static_cast<OwnStream*>(stream.state()->tenant.load(std::memory_order_acquire));
  if (own == nullptr || &own->owner != &allocator || allocator.inherited()) return {};
  heap = own->heap.get();
  return {heap->lock, std::try_to_lock};
}

Address allocate_at_once(const Allocator& allocator, std::size_t bytes, StreamView stream) {
  StreamHeap* own = nullptr;
  const auto lock = try_to_enter(allocator, stream, own);
  const std::size_t rounded = round_up(bytes, kBlockAlignment);  // 0 if it overflows.
  if (!lock || rounded - 1 >= own->credit) return 0;
  const Address address = own->heap.allocate(rounded);
  if (address != 0) own->credit -= rounded;
  ++own->allocations;
  return address;
}

bool free_at_once(const Allocator& allocator, Address address, StreamView stream) noexcept {
  StreamHeap* own = nullptr;
  const auto lock = try_to_enter(allocator, stream, own);
  if (!lock) return false;
  const std::size_t bytes = own->heap.free(address);
  own->credit += bytes;
  return bytes > 0;
}

[[gnu::noinline]] Address allocate_untagged(Allocator& allocator, std::size_t bytes,
                                            StreamView stream) {
  return allocator.allocate(bytes, stream, {});
}

}  // namespace
}  // namespace detail

Manager& Manager::of(Device& device) {
  detail::require_own(device);
  return device.backend().services().get<Manager>(
      [&] { return std::make_shared<Manager>(std::make_unique<detail::Allocator>(device)); });
}

Manager::Manager(std::unique_ptr<detail::Allocator> allocator) noexcept
    : allocator_(std::move(allocator)) {}
Manager::~Manager() = default;

[[gnu::flatten]] void* Manager::allocate(std::size_t bytes, StreamView stream) {
  const detail::Address address = detail::allocate_at_once(*allocator_, bytes, stream);
  return reinterpret_cast<void*>(
      address != 0 ? address : detail::allocate_untagged(*allocator_, bytes, stream));
}

void* Manager::allocate(std::size_t bytes, StreamView stream, const AllocationOptions& options) {
  const detail::Address address =
      options.tag.empty() ? detail::allocate_at_once(*allocator_, bytes, stream) : 0;
  return reinterpret_cast<void*>(address != 0 ? address
                                              : allocator_->allocate(bytes, stream, options));
}

[[gnu::flatten]] std::error_code Manager::deallocate(void* address, StreamView stream) noexcept {
  const auto at = reinterpret_cast<detail::Address>(address);
  if (detail::free_at_once(*allocator_, at, stream)) return detail::no_error;
  return allocator_->deallocate(at, stream);
}

std::error_code Manager::deallocate(void* address, std::size_t /*bytes*/,
                                    StreamView stream) noexcept {
  return deallocate(address, stream);
}

Reservation Manager::reserve(std::size_t bytes, const AllocationOptions& options) {
  return detail::reserve(*allocator_, bytes, options, detail::Allocator::Purpose::reservation);
}

void Manager::park(std::string_view tag, const std::filesystem::path& to,
                   const Deadline& deadline) {
  allocator_->park(tag, &to, deadline);
}
void Manager::discard(std::string_view tag, const Deadline& deadline) {
  allocator_->park(tag, nullptr, deadline);
}
void Manager::wake(std::string_view tag, const Deadline& deadline) {
  allocator_->wake(tag, deadline);
}
std::size_t Manager::trim(const Deadline& deadline) { return allocator_->trim(deadline); }
Statistics Manager::statistics() const { return allocator_->statistics(); }

}  // namespace vramp
