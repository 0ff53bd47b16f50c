// Devices and streams.

#include "c/boundary.hpp"
#include "vramp/error.hpp"

using namespace vramp;
using namespace vramp::c;

vramp_status vramp_device_open(const char* name, vramp_device** device) {
  return guarded(
      [&] { required(device, "device") = handle_of(Device::open(&required(name, "name"))); });
}

vramp_status vramp_stream_create(vramp_device* device, vramp_stream** stream) {
  return guarded([&] {
    vramp_stream*& result = required(stream, "stream");
    auto made = std::make_unique<vramp_stream>();
    made->view = made->own.emplace(device_of(device));
    result = made.release();
  });
}

vramp_status vramp_stream_wrap(void* native_handle, vramp_stream** stream) {
  return guarded([&] {
    vramp_stream*& result = required(stream, "stream");
    result = new vramp_stream{std::nullopt, StreamView::native(native_handle)};
  });
}

void* vramp_stream_native_handle(const vramp_stream* stream, bool never_captured) {
  return view_of(stream).native_handle(never_captured ? HandleUse::never_captured : HandleUse::any);
}

vramp_status vramp_stream_synchronize(const vramp_stream* stream) {
  return guarded([&] {
    const auto& own = required(stream, "stream").own;
    if (!own)
      throw Error(Errc::invalid_argument, "stream", "this stream is not one that vramp created");
    own->synchronize(deadline_of_this_call());
  });
}

void vramp_stream_destroy(vramp_stream* stream) { delete stream; }
