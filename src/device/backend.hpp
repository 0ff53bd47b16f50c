#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/descriptor.hpp"
#include "base/lifetime.hpp"
#include "device/gate.hpp"
#include "device/services.hpp"
#include "vramp/device.hpp"

// The seam between vramp and a kind of device. The classes above it check arguments and enforce the
// rules, so that what a GPU forbids fails on the host too; a back end only does as it is told.
// Everything is thread-safe, and reports failure by throwing Error.

namespace vramp::detail {

enum class Sharing { exclusive, shareable };
enum class Access { read, read_write };
enum class CopyKind { upload, download, on_device };

/// Streams and events: things that finish.
class Awaitable {
 public:
  Awaitable() = default;
  Awaitable(const Awaitable&) = delete;
  Awaitable& operator=(const Awaitable&) = delete;
  virtual ~Awaitable() = default;

  virtual bool done() = 0;
  virtual void synchronize() = 0;
  virtual void* native_handle() noexcept = 0;
};

class BackendEvent : public Awaitable {
 public:
  std::atomic<bool> exposed{false};  ///< The program has its native handle.
};

/// A CUDA graph that a stream's work is going into, instead of running.
struct Capture {
  std::uint64_t id = 0;
  void* graph = nullptr;  ///< Null once the capture has failed.
};

struct OneCopy {
  void* target = nullptr;
  const void* source = nullptr;
  std::size_t bytes = 0;
};

class BackendStream : public Awaitable {
 public:
  virtual void copy(CopyKind kind, void* target, const void* source, std::size_t bytes) = 0;
  virtual void fill(void* target, std::byte value, std::size_t bytes) = 0;

  /// In any order, and in one call where the device has such a call.
  void copy_all(CopyKind kind, std::span<const OneCopy> copies) {
    if (copies.size() > 1 && copy_together(copies)) return;
    for (const auto& [target, source, bytes] : copies) copy(kind, target, source, bytes);
  }

  /// False if it cannot, for whatever reason; copy() then tells which.
  virtual bool copy_together(std::span<const OneCopy> /*copies*/) { return false; }

  /// For a word of pinned host memory. The store follows all that the earlier work wrote. The wait
  /// is for `least` or more; the driver cannot see it, so what ends it must be queued already.
  virtual void store_word(std::atomic<std::uint64_t>& word, std::uint64_t value) = 0;
  virtual void await_word(std::atomic<std::uint64_t>& word, std::uint64_t least) = 0;

  /// `event` comes from the same back end.
  virtual void record(BackendEvent& event) = 0;
  virtual void wait(BackendEvent& event) = 0;
};

/// A stream that the program owns, for the length of one call.
class NativeStream : public BackendStream {
 public:
  virtual std::optional<Capture> capture() = 0;

  /// Unlike the handle, never given to another stream. Asking during a capture ruins that.
  virtual std::uint64_t id() = 0;
};

/// The driver's own stream-ordered allocator. Its memory goes back at destruction.
class BackendPool {
 public:
  BackendPool() = default;
  BackendPool(const BackendPool&) = delete;
  BackendPool& operator=(const BackendPool&) = delete;
  virtual ~BackendPool() = default;

  /// Null if the device has no room.
  virtual void* allocate(std::size_t bytes, BackendStream& stream) = 0;
  virtual void free(void* address, BackendStream& stream) noexcept = 0;

  /// No queued work may still use the block.
  virtual void free_unused(void* address) noexcept = 0;

  /// Gives back what it holds for blocks whose free is known to have finished.
  virtual void trim() noexcept = 0;
  virtual std::size_t reserved() = 0;
};

/// A whole piece of physical memory. It is freed once it has no object, mapping or descriptor left,
/// in any process.
class BackendMemory {
 public:
  BackendMemory() = default;
  BackendMemory(const BackendMemory&) = delete;
  BackendMemory& operator=(const BackendMemory&) = delete;
  virtual ~BackendMemory() = default;

  /// All of it, onto reserved addresses, with no access yet.
  virtual void map_at(std::span<std::byte> range) = 0;
  virtual Descriptor export_descriptor() = 0;
};

struct DeviceIdentity {
  DeviceKind kind = DeviceKind::host;
  int ordinal = 0;
  std::string name;
  std::string uuid;
  std::string model;
};

class Backend {
 public:
  explicit Backend(DeviceIdentity identity) : identities_{std::move(identity)} {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] const DeviceIdentity& identity() const noexcept { return *identity_; }

  /// For a process that goes on with another GPU in this one's place. One thread at a time.
  void take_uuid(std::string uuid) {
    identities_.emplace_front(identity()).uuid = std::move(uuid);
    identity_ = &identities_.front();
  }

  [[nodiscard]] const ForkGuard& fork_guard() const noexcept { return guard_; }

  [[nodiscard]] Services& services() noexcept { return services_; }

  /// Whether the CPU may dereference the device's addresses.
  [[nodiscard]] virtual bool host_addressable() const noexcept = 0;

  /// Sizes and addresses of memory are multiples of this.
  virtual std::size_t granularity() = 0;
  virtual MemoryInfo memory() = 0;

  virtual std::span<std::byte> reserve(std::size_t bytes) = 0;
  virtual void unreserve(std::span<std::byte> range) noexcept = 0;
  virtual void set_access(std::span<std::byte> range, Access access) = 0;
  virtual void unmap(std::span<std::byte> range) noexcept = 0;

  /// Throws OutOfMemory.
  virtual std::unique_ptr<BackendMemory> create_memory(std::size_t bytes, Sharing sharing) = 0;

  /// `fd` stays the caller's.
  virtual std::unique_ptr<BackendMemory> import_memory(int fd, std::size_t bytes) = 0;

  /// Lets streams copy to and from host memory at full speed, without holding up the caller.
  virtual void pin(std::span<std::byte> memory, Access access) = 0;
  virtual void unpin(std::span<std::byte> memory) noexcept = 0;

  virtual std::unique_ptr<BackendStream> create_stream() = 0;
  virtual std::unique_ptr<BackendEvent> create_event() = 0;

  /// These three throw Error (invalid_argument) on a device that has no such thing.
  virtual std::unique_ptr<NativeStream> borrow_stream(void* handle) = 0;
  virtual std::unique_ptr<BackendPool> create_pool(std::uint64_t release_threshold) = 0;

  /// These two use a stream of the program with the fewest calls of the driver. The caller has a
  /// pass at the gate. They give nothing and false for a stream that is capturing, and after any
  /// error; borrow_stream() can then tell more.
  virtual std::optional<std::uint64_t> try_stream_id(void* /*handle*/) { return {}; }
  virtual bool try_record(void* /*handle*/, BackendEvent& /*event*/) { return false; }

  /// Calls `notify`, on any thread, once the graph and all made from it are gone and have finished.
  /// It may not use the device.
  virtual void when_graph_is_gone(const Capture& capture, std::function<void()> notify) = 0;

  /// Waits for all that this process has queued on the device, vramp's or not. It fails, and ruins
  /// the capture, if any thread is capturing a graph.
  virtual bool drain() noexcept = 0;

 private:
  std::forward_list<DeviceIdentity> identities_;  // Other threads may be reading an earlier one.
  std::atomic<const DeviceIdentity*> identity_{&identities_.front()};
  ForkGuard guard_;
  Services services_;
};

/// Makes several steps on a GPU one, as a suspension sees them. The host has no gate.
class GpuPass {
 public:
  explicit GpuPass(const Device& device) {
    if (device.kind() == DeviceKind::cuda) pass_.emplace();
  }

 private:
  std::optional<GatePass> pass_;
};

/// Throws Error (forked) if `device`, and so every object on it, belongs to a parent process.
inline void require_own(const Device& device) {
  device.backend().fork_guard().check(device.name());
}

}  // namespace vramp::detail
