#include "program/frees.hpp"

#include <utility>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/shared_blocks.hpp"
#include "device/viewed_stream.hpp"
#include "program/captures.hpp"
#include "program/pools.hpp"
#include "program/program.hpp"

namespace vramp::detail {
namespace {

using Fence = std::shared_ptr<BackendEvent>;

struct PendingFree {
  ProgramBlock block;
  Fence fence;  // Behind its last use. Null if that may be on any stream.
};

struct PendingFrees {
  Mutex mutex;
  std::vector<PendingFree> all GUARDED_BY(mutex);

  void add(PendingFree pending) {
    const MutexLock lock(mutex);
    all.push_back(std::move(pending));
  }

  bool is_empty() {
    const MutexLock lock(mutex);
    return all.empty();
  }

  std::vector<PendingFree> take_all() {
    const MutexLock lock(mutex);
    return std::exchange(all, {});
  }
};

/// The pool takes blocks back only in a stream's order. This one serves where the program names
/// none.
struct FreeingStream {
  explicit FreeingStream(Backend& gpu) : stream(gpu.create_stream()) {}
  std::unique_ptr<BackendStream> stream;
};

Fence fence_behind_all_work(Backend& gpu) {
  Fence fence = gpu.create_event();
  Context& context = context_of(gpu);
  if (context.driver().record_all_work == nullptr) {
    gpu.drain();
  } else {
    context.call("record an event", &Driver::record_all_work, context.if_active(),
                 static_cast<CUevent>(fence->native_handle()));
  }
  return fence;
}

void return_to_pool(const ProgramBlock& block) {
  Backend& gpu = block.gpu->backend();
  BackendStream& stream =
      *gpu.services()
           .get<FreeingStream>([&] { return std::make_shared<FreeingStream>(gpu); })
           .stream;
  stream.wait(*fence_behind_all_work(gpu));
  program_heap().free_on(block.bytes.data(), stream.native_handle());
}

enum class Patience { none, until_finished };

/// False if its work has not finished.
bool finish_free(PendingFree& pending, Patience patience) {
  const ProgramBlock& block = pending.block;
  if (block.kind == ProgramBlock::Kind::pooled) {
    return_to_pool(block);
    return true;
  }
  if (patience == Patience::until_finished) {
    block.gpu->backend().drain();
  } else {
    if (!pending.fence) pending.fence = fence_behind_all_work(block.gpu->backend());
    if (!pending.fence->done()) return false;
  }
  if (block.kind == ProgramBlock::Kind::imported) {
    unmap_shared_block(*block.gpu, block.region);
  } else {
    program_heap().free(block.bytes.data());
  }
  return true;
}

/// Looking at all of the context's work would ruin a capture, so the frees outwait those.
void finish_frees(Patience patience) {
  auto& frees = process_local<PendingFrees>();
  if (frees.is_empty()) return;
  outside_captures([&] {
    for (PendingFree& pending : frees.take_all()) {
      bool is_finished = false;
      failure_of([&] { is_finished = finish_free(pending, patience); });
      if (!is_finished) frees.add(std::move(pending));
    }
  });
}

}  // namespace

void free_after_stream(const ProgramBlock& block, CUstream stream) {
  Fence fence;
  const auto failure = failure_of([&] {
    Backend& streams_gpu = device_of(StreamView::native(stream)).backend();
    fence = streams_gpu.create_event();
    streams_gpu.borrow_stream(stream)->record(*fence);
  });
  // vramp's events are of primary contexts, so a stream of any other context has to be waited for.
  if (failure) started_driver().cuStreamSynchronize(stream);
  process_local<PendingFrees>().add({block, fence});
}

void free_after_all_work(const ProgramBlock& block) {
  // It joins the others only if it cannot finish now, or another thread could take it from under
  // this call, which would then return too soon.
  PendingFree pending{block, nullptr};
  bool is_finished = false;
  outside_captures(
      [&] { failure_of([&] { is_finished = finish_free(pending, Patience::until_finished); }); });
  if (!is_finished) process_local<PendingFrees>().add(std::move(pending));
  finish_frees(Patience::none);
}

void collect_finished_frees() {
  finish_frees(Patience::none);
  apply_release_thresholds();
}

bool release_freed_memory() {
  if (!gate_covers_program()) return false;
  ProgramHeap& memory = program_heap();
  const bool had_frees = !process_local<PendingFrees>().is_empty();
  const std::size_t pooled = memory.pooled_bytes();
  finish_frees(Patience::until_finished);
  outside_captures([&] { memory.trim(); });
  return had_frees || memory.pooled_bytes() < pooled;
}

}  // namespace vramp::detail
