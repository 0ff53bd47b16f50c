#pragma once

#include "memory/allocator.hpp"

namespace vramp::detail {

/// The inside of a Reservation.
struct ReservedBytes {
  explicit ReservedBytes(Allocator& from) : allocator(from) {}
  ReservedBytes(const ReservedBytes&) = delete;
  ReservedBytes& operator=(const ReservedBytes&) = delete;
  ~ReservedBytes() { allocator.cancel(rest); }

  Allocator& allocator;
  Extent rest;  ///< Under the allocator's mutex.
};

/// Blocks that are drawn from the result follow each other.
Reservation reserve(Allocator& allocator, std::size_t bytes, const AllocationOptions& options,
                    Allocator::Purpose purpose);

}  // namespace vramp::detail
