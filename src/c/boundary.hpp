#pragma once

#include <optional>
#include <string>
#include <system_error>

#include "vramp/stream.hpp"
#include "vramp/vramp.h"

// What every C function needs: no exception crosses to the caller, and no null pointer is followed.

struct vramp_stream {  // NOLINT(readability-identifier-naming): C's name.
  std::optional<vramp::Stream> own;
  vramp::StreamView view;
};

namespace vramp::c {

/// Keeps the message of the exception that is being handled, and returns its status.
vramp_status report_current_exception() noexcept;

template <class Body>
vramp_status guarded(Body body) noexcept {
  try {
    body();
    return VRAMP_OK;
  } catch (...) {
    return report_current_exception();
  }
}

/// From now, by vramp_set_timeout.
Deadline deadline_of_this_call();

[[noreturn]] void refuse_null(const char* name);

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse_null(name);
  return *pointer;
}

/// Throws Error for a deallocation that failed.
void require_freed(std::error_code code, const void* address);

inline Device& device_of(vramp_device* device) {
  return required(reinterpret_cast<Device*>(device), "device");
}
inline vramp_device* handle_of(Device& device) { return reinterpret_cast<vramp_device*>(&device); }
inline StreamView view_of(const vramp_stream* stream) {
  return stream != nullptr ? stream->view : StreamView();
}
inline std::string or_empty(const char* text) { return text != nullptr ? text : ""; }

}  // namespace vramp::c
