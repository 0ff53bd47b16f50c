#pragma once

#include <fcntl.h>
#include <poll.h>

#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "device/stream_state.hpp"
#include "ipc/control.hpp"
#include "support/own_keeper.hpp"

namespace vramp::test {

inline Deadline at_once() { return Deadline::after({}); }
inline ArrayType bytes_type(std::int64_t count) { return {DType::u8, {count}}; }

inline std::vector<std::string> object_names() {
  std::vector<std::string> all;
  for (const BundleRecord& object : request_listing({}).objects) all.push_back(object.name);
  return all;
}

inline bool is_readable(int fd) {
  pollfd watched{fd, POLLIN, 0};
  return poll(&watched, 1, 0) == 1;
}

/// Holds a stream of the host until lift(), or destruction.
class HeldStream {
 public:
  HeldStream() { StreamView(stream).state()->backend->await_word(word_, 1); }
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;
  ~HeldStream() {
    lift();
    StreamView(stream).state()->backend->synchronize();
  }

  void lift() { word_ = 1; }

  Stream stream{Device::open("host")};

 private:
  SharedWord word_{0};
};

}  // namespace vramp::test
