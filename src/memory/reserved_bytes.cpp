#include "memory/reserved_bytes.hpp"

#include "base/sizes.hpp"

namespace vramp {

Reservation detail::reserve(Allocator& allocator, std::size_t bytes,
                            const AllocationOptions& options, Allocator::Purpose purpose) {
  auto held = std::make_unique<ReservedBytes>(allocator);
  const Address address = allocator.allocate(bytes, {}, options, purpose);
  held->rest = {address, round_up(bytes, kBlockAlignment)};
  return Reservation(std::move(held));
}

Reservation::Reservation(std::unique_ptr<detail::ReservedBytes> held) noexcept
    : held_(std::move(held)) {}
Reservation::Reservation(Reservation&& other) noexcept = default;
Reservation& Reservation::operator=(Reservation&& other) noexcept = default;
Reservation::~Reservation() = default;

void* Reservation::allocate(std::size_t bytes, StreamView /*stream*/) {
  return reinterpret_cast<void*>(held_->allocator.draw(held_->rest, bytes));
}

std::error_code Reservation::deallocate(void* address, std::size_t /*bytes*/,
                                        StreamView stream) noexcept {
  return held_->allocator.deallocate(reinterpret_cast<detail::Address>(address), stream);
}

std::size_t Reservation::remaining() const { return held_->allocator.size_of(held_->rest); }

}  // namespace vramp
