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
    const Collective& next = launched.front();
    // The word after each rank's round tells the other which GPU it is on, counting from 1.
    const auto gpu = static_cast<std::uint64_t>(next.gpu) + 1;
    word_at(next.own_word + 8) = gpu;
    word_at(next.own_word) = next.round;
    if (word_at(next.others_word) >= next.round) continue;
    require(!state().is_restored || word_at(next.others_word + 8) != gpu,
            "a restored context's kernel waits for another process's on the same GPU");
    return true;
  }
  return false;
}

}  // namespace

void launch_collective(Collective collective) {
  collective.gpu = current_gpu();
  state().collectives.push_back(collective);
  if (state().collectives.size() == 1) std::thread(await_collectives).detach();
}

void await_collectives() {
  while (advance_collectives()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace fake_cuda
