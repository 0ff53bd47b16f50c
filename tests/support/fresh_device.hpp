#pragma once

#include "base/sizes.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/host/host_backend.hpp"
#include "support/support.hpp"

namespace vramp::test {

/// The same hardware as Device::open gives, with a manager that nothing has used or installed.
inline std::unique_ptr<Device> fresh_device(std::string_view kind) {
  return std::make_unique<Device>(kind == "host" ? make_host_backend()
                                                 : std::move(survey_cuda().backends.at(0)));
}

class OnFreshDevice : public OnEachKind {
 protected:
  Device& device() {
    if (!device_) device_ = fresh_device(GetParam());
    return *device_;
  }
  Manager& manager() { return Manager::of(device()); }
  void install_with(const ManagerOptions& options) { install(device(), {.options = options}); }

  /// Both are over when they return.
  void write(void* block, const std::string& content) {
    Stream stream(device());
    stream.upload(block, bytes_of(content));
    stream.synchronize();
  }
  bool holds(const void* block, const std::string& content) {
    return read_back(device(), block, content.size()) == content;
  }

 private:
  std::unique_ptr<Device> device_;
};

/// Queues enough writes to `block` that they are far from over when this returns.
inline void keep_writing(Stream& stream, void* block, std::size_t bytes, char value) {
  const int count = stream.native_handle(HandleUse::never_captured) != nullptr ? 100 : 10;
  for (int i = 0; i < count; ++i) stream.fill(block, static_cast<std::byte>(value), bytes);
}

inline OutOfMemory out_of_memory_from(const std::function<void()>& action) {
  try {
    action();
  } catch (const OutOfMemory& error) {
    return error;
  }
  throw std::logic_error("it did not run out of memory");
}

}  // namespace vramp::test
