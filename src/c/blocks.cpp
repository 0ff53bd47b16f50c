// The manager.

#include "base/text.hpp"
#include "c/boundary.hpp"
#include "vramp/error.hpp"
#include "vramp/manager.hpp"

using namespace vramp;
using namespace vramp::c;

struct vramp_reservation {  // NOLINT(readability-identifier-naming): C's name.
  Reservation held;
};

namespace {

Manager& manager_of(vramp_device* device) { return Manager::of(device_of(device)); }

}  // namespace

vramp_status vramp_allocate(vramp_device* device, size_t bytes, const vramp_stream* stream,
                            const char* tag, void** address) {
  return guarded([&] {
    void*& result = required(address, "address") = nullptr;
    result = manager_of(device).allocate(bytes, view_of(stream),
                                         {or_empty(tag), deadline_of_this_call()});
  });
}

vramp_status vramp_deallocate(vramp_device* device, void* address, const vramp_stream* stream) {
  return guarded(
      [&] { require_freed(manager_of(device).deallocate(address, view_of(stream)), address); });
}

vramp_status vramp_park_tag(vramp_device* device, const char* tag, const char* to) {
  return guarded(
      [&] { manager_of(device).park(or_empty(tag), or_empty(to), deadline_of_this_call()); });
}

vramp_status vramp_discard_tag(vramp_device* device, const char* tag) {
  return guarded([&] { manager_of(device).discard(or_empty(tag), deadline_of_this_call()); });
}

vramp_status vramp_wake_tag(vramp_device* device, const char* tag) {
  return guarded([&] { manager_of(device).wake(or_empty(tag), deadline_of_this_call()); });
}

vramp_status vramp_trim(vramp_device* device, size_t* released) {
  return guarded([&] {
    const std::size_t bytes = manager_of(device).trim(deadline_of_this_call());
    if (released != nullptr) *released = bytes;
  });
}

vramp_status vramp_reserve(vramp_device* device, size_t bytes, const char* tag,
                           vramp_reservation** reservation) {
  return guarded([&] {
    vramp_reservation*& result = required(reservation, "reservation");
    result = new vramp_reservation{
        manager_of(device).reserve(bytes, {or_empty(tag), deadline_of_this_call()})};
  });
}

vramp_status vramp_reservation_allocate(vramp_reservation* reservation, size_t bytes,
                                        void** address) {
  return guarded([&] {
    void*& result = required(address, "address") = nullptr;
    result = required(reservation, "reservation").held.allocate(bytes, {});
  });
}

vramp_status vramp_reservation_remaining(const vramp_reservation* reservation, size_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = required(reservation, "reservation").held.remaining(); });
}

void vramp_reservation_destroy(vramp_reservation* reservation) { delete reservation; }

vramp_status vramp_get_statistics(vramp_device* device, vramp_statistics* statistics) {
  return guarded([&] {
    const Statistics all = manager_of(device).statistics();
    required(statistics, "statistics") = {all.live, all.peak, all.reserved, all.largest_free};
  });
}

vramp_status vramp_get_tag_statistics(vramp_device* device, const char* tag,
                                      vramp_tag_statistics* statistics) {
  return guarded([&] {
    const Statistics all = manager_of(device).statistics();
    const auto found = all.tags.find(or_empty(tag));
    if (found == all.tags.end()) {
      throw Error(
          Errc::not_found, or_empty(tag),
          detail::text("nothing was ever allocated under tag {}", detail::quote(or_empty(tag))));
    }
    const TagStatistics& one = found->second;
    required(statistics, "statistics") = {one.live, one.peak, one.reserved, one.parked};
  });
}

vramp_status vramp_for_each_tag(vramp_device* device,
                                void (*visit)(const char*, const vramp_tag_statistics*, void*),
                                void* user) {
  return guarded([&] {
    if (visit == nullptr) refuse_null("visit");
    for (const auto& [name, one] : manager_of(device).statistics().tags) {
      const vramp_tag_statistics statistics{one.live, one.peak, one.reserved, one.parked};
      visit(name.c_str(), &statistics, user);
    }
  });
}
