#pragma once

#include <cstddef>
#include <functional>

#include "vramp/device.hpp"

namespace vramp::detail {

/// Whom a process under `vramp run` asks before it takes memory on a GPU. Thread-safe.
class Admission {
 public:
  Admission() = default;
  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;
  virtual ~Admission() = default;

  /// Waits until `bytes` can be taken; false if they never could. The caller holds no lock, and its
  /// pass of the gate, if it has only one, is given up meanwhile.
  [[nodiscard]] virtual bool await_room(Device& gpu, std::size_t bytes) = 0;

  /// Just before memory is made. It waits only for what is idle already, and throws OutOfMemory.
  virtual void take(Device& gpu, std::size_t bytes) = 0;

  /// What this thread took is now in held_bytes(), or was not made.
  virtual void settle() noexcept = 0;

  /// Before memory comes back from a suspension.
  virtual void take_again(Device& gpu, std::size_t bytes) = 0;

  /// Runs `step`, which takes an unknown amount, between others' restores.
  virtual void between_restores(Device& gpu, const std::function<void()>& step) = 0;

  /// What the program is told in place of `by_driver`.
  virtual MemoryInfo memory(Device& gpu, MemoryInfo by_driver) = 0;
};

/// Null outside `vramp run`.
Admission* admission() noexcept;
void set_admission(Admission& keeper) noexcept;

}  // namespace vramp::detail
