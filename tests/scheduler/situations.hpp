#pragma once

#include "scheduler/policy.hpp"
#include "support/support.hpp"

// The parts from which tests make up a Situation on one GPU.

namespace vramp::test {

using Verdict = Decision::Kind;

inline GpuBytes on_gpu(std::int64_t bytes) { return {{"gpu", bytes}}; }

/// It has run long enough, and may go.
inline Occupant tenant(std::uint64_t id, std::int64_t bytes, std::int64_t idle_ms = kNever) {
  return {.id = id,
          .group = id,
          .is_evictable = true,
          .idle_ms = idle_ms,
          .idle_limit_ms = 60'000,
          .running_ms = kLeastRunMs,
          .held = on_gpu(bytes),
          .freed_by_eviction = on_gpu(bytes)};
}

inline Occupant asleep(std::uint64_t id, std::int64_t bytes) {
  Occupant made = tenant(id, 0);
  made.phase = Phase::away;
  made.absent = on_gpu(bytes);
  return made;
}

/// It has a context of 5 beside that memory, and can give any part of the memory.
inline Occupant divisible(std::uint64_t id, std::int64_t memory, std::int64_t idle_ms = kNever) {
  Occupant made = tenant(id, memory + 5, idle_ms);
  made.divisible = on_gpu(memory);
  made.context = on_gpu(5);
  return made;
}

inline Occupant partly_parked(std::uint64_t id, std::int64_t left, std::int64_t gone,
                              std::int64_t idle_ms) {
  Occupant made = divisible(id, left, idle_ms);
  made.phase = Phase::away;
  made.absent = on_gpu(gone);
  return made;
}

inline Occupant preemptible(std::uint64_t id, std::int64_t memory, std::int32_t priority = 0) {
  Occupant made = divisible(id, memory);
  made.is_preemptible = true;
  made.priority = priority;
  made.busy_ms = made.running_ms = kLongBusyMs;
  return made;
}

inline RoomRequest allocation(std::uint64_t id, std::int64_t bytes,
                              std::int64_t patience_ms = kNever) {
  return {id, {.serial = 1, .bytes = on_gpu(bytes), .patience_ms = patience_ms}};
}

inline RoomRequest resumption(std::uint64_t id, std::int64_t bytes, std::int64_t first = 0) {
  return {
      id,
      {.serial = 1, .bytes = on_gpu(bytes), .minimum_to_start = on_gpu(first), .resumes = true}};
}

}  // namespace vramp::test
