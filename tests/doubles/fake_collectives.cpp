// Kernels that wait for another process's, as NCCL's do. A thread runs them in the order of their
// launches.

#include <atomic>
#include <thread>

#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

std::atomic_ref<std::uint64_t> word_at(CUdeviceptr address) {
  std::uint64_t* word = nullptr;
  visit_device_range(address, 8, CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                     [&](char* view, auto...) { word = reinterpret_cast<std::uint64_t*>(view); });
  return std::atomic_ref(*word);
}

/// False once all have finished.
bool advance_collectives() {
  const std::scoped_lock lock(state().mutex);
  for (auto& launched = state().collectives; !launched.empty(); launched.pop_front()) {
    word_at(launched.front().own_word) = launched.front().round;
    if (word_at(launched.front().others_word) < launched.front().round) return true;
  }
  return false;
}

}  // namespace

void launch_collective(const Collective& collective) {
  state().collectives.push_back(collective);
  if (state().collectives.size() == 1) std::thread(await_collectives).detach();
}

void await_collectives() {
  while (advance_collectives()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace fake_cuda
