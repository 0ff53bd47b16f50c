#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/mappings.hpp"
#include "vramp/deadline.hpp"
#include "vramp/device.hpp"

// Standing between an unmodified program and the driver. Thread-safe.

namespace vramp::detail {

/// What the program's plain device allocations come from. It is called under a pass of the gate.
class ProgramMemory {
 public:
  struct Block {
    std::span<std::byte> bytes;
    std::span<std::byte> region;  ///< The mapped memory that it lies in.
  };

  /// A region consists of pieces of this size, but for the last. A process that is evicted gives
  /// its memory to the next piece by piece.
  static constexpr std::size_t kPieceBytes = std::size_t{1} << 30U;

  ProgramMemory() = default;
  ProgramMemory(const ProgramMemory&) = delete;
  ProgramMemory& operator=(const ProgramMemory&) = delete;
  virtual ~ProgramMemory() = default;

  /// Throws OutOfMemory.
  virtual Block allocate(Device& device, std::size_t bytes) = 0;

  /// Whether that would take no more of the device.
  virtual bool has_small_room(const Device& device, std::size_t bytes) = 0;

  /// No queued work may still use the block. It does nothing unless one starts there.
  virtual void free(const std::byte* start) = 0;

  /// The same in the order of a stream, from one pool on one device.
  virtual std::byte* allocate_on(Device& device, std::size_t bytes, void* native_stream) = 0;
  virtual void free_on(std::byte* start, void* native_stream) = 0;
  virtual std::size_t pooled_bytes() = 0;

  /// Waits for the pool's frees, and gives back all that is free.
  virtual void trim() = 0;

  /// Gives back what is free by now, down to `keep` bytes in all, without waiting. Returns false if
  /// unfinished frees kept it from getting there.
  virtual bool trim_finished(std::size_t keep) = 0;
};

/// The layers above. Both functions may be called often, and at once.
struct InterceptionClient {
  ProgramMemory& (*memory)() = nullptr;
  void (*driver_started)() = nullptr;
};

/// A function that does as the driver's `function` does, through the gate. See Interceptor.
void* intercept(const char* name, void* function, std::ptrdiff_t spare_word,
                const InterceptionClient& client) noexcept;

/// What the program was seen to use that would not survive a suspension: "managed memory".
std::optional<std::string> obstacle_to_suspension();

/// Those that the program made by itself, and that can be parked.
std::vector<Mapping> programs_mappings();

/// The bytes of its own virtual memory, mapped or not, by a GPU's ordinal.
std::map<int, std::size_t> programs_virtual_bytes();

/// Waits for the program's frees, and gives back their memory and what its pools hold free. It does
/// nothing while a graph is being captured. Returns whether there was any.
bool release_freed_memory();

/// Those on which the process may have a context.
std::vector<Device*> gpus_in_use();

/// Notes what queries are to be told while it sleeps. Behind the closed gate.
void prepare_answers();

/// The kinds of memory that the program was seen to take straight from the driver.
std::vector<std::string> unmanaged_kinds_of_memory();

/// Waits for the work in all of the process's contexts, and starts none. Behind the closed gate.
void await_all_gpu_work(const Deadline& deadline);

}  // namespace vramp::detail
