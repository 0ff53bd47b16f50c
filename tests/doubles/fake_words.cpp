// Streams that store and await words of pinned memory. Another process may be waiting for a store,
// so a thread runs the stream up to it, a little later.

#include <atomic>
#include <thread>

#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

struct Store {
  std::shared_ptr<Queue> queue;
  std::size_t position;
};

std::vector<Store>& stores_to_come() {
  static auto* const stores = new std::vector<Store>;
  std::erase_if(*stores,
                [](const Store& store) { return store.queue->finished >= store.position; });
  return *stores;
}

std::atomic<std::uint64_t>& pinned_word(CUdeviceptr address) {
  auto* const word = reinterpret_cast<std::atomic<std::uint64_t>*>(address);
  require(is_pinned(word), "a stream's word is pinned");
  return *word;
}

}  // namespace
}  // namespace fake_cuda

using namespace fake_cuda;

// NOLINTBEGIN(readability-identifier-naming): the parameters have cuda.h's names.

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr addr, cuuint64_t value,
                              unsigned /*flags*/) {
  return call(Needs::context, [&] {
    add_step(stream, [=] { pinned_word(addr) = value; });
    const auto& queue = live_stream(stream).queue;
    std::thread([store = stores_to_come().emplace_back(Store{queue, queue->end()})] {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      const std::scoped_lock lock(state().mutex);
      store.queue->run_until(store.position);
    }).detach();
    return CUDA_SUCCESS;
  });
}

// It waits under the fake's lock, so it first runs the stores that were queued before it.
CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr addr, cuuint64_t value, unsigned flags) {
  return call(Needs::context, [&] {
    require(flags == CU_STREAM_WAIT_VALUE_GEQ, "a stream waits for a counter");
    add_step(stream, [=, earlier = stores_to_come()] {
      for (const Store& store : earlier) store.queue->run_until(store.position);
      while (pinned_word(addr) < value) std::this_thread::sleep_for(std::chrono::microseconds(100));
    });
    return CUDA_SUCCESS;
  });
}

// NOLINTEND(readability-identifier-naming)
