#pragma once

#include <cuda.h>

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace fake_cuda {

constexpr std::size_t kGranularity = std::size_t{2} << 20U;
constexpr int kMostGpus = 4;
constexpr CUdeviceptr kFirstAddress = CUdeviceptr{1} << 60U;  // No CPU can have it.

/// Physical memory: a memory file, which only the fake itself maps.
struct Memory {
  Memory(int descriptor, std::size_t size, int owner);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  int fd;
  std::size_t bytes;
  int gpu;
  char* shadow;
  bool exportable = false;
  bool is_on_host = false;
  bool is_virtual = false;  // From the virtual memory API.
  CUmemAllocationProp properties{};
  const char* trait = nullptr;  // What it makes of its process; see fake_processes.cpp.

  void set_trait(const char* name);
};

struct Mapping {
  std::shared_ptr<Memory> memory;
  CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_NONE;
  std::set<int> open_to{};  // The GPUs that virtual memory has been made accessible to.
};

struct Queue {
  std::deque<std::function<void()>> steps;
  std::size_t finished = 0;

  [[nodiscard]] std::size_t end() const { return finished + steps.size(); }
  void run_until(std::size_t position);
};

/// The steps that a capture has gathered. Its executable shares it.
struct Graph {
  std::uint64_t capture_id = 0;
  std::vector<std::function<void()>> steps;
  std::vector<std::shared_ptr<void>> user_objects;
};

/// A launch of the kernel `meet`.
struct Collective {
  CUdeviceptr own_word = 0;
  CUdeviceptr others_word = 0;
  std::uint64_t round = 0;
  int gpu = 0;
};

struct State {
  std::mutex mutex;
  int started_by = 0;        // A process id.
  std::vector<int> visible;  // Ordinal to GPU.
  std::map<CUdeviceptr, std::size_t> reservations;
  std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Memory>> handles;  // References.
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<const char*, std::size_t> pinned;
  std::map<const char*, int> pinned_by;  // The GPU whose context did it.
  std::map<int, std::size_t> used_by_gpu;
  std::set<CUdeviceptr> plain_allocations;
  std::multiset<std::string> traits;
  std::set<CUdevice> active_contexts;
  std::set<std::pair<CUcontext, CUcontext>> peer_access;  // The user, and the owner.
  std::deque<Collective> collectives;                     // Launched, and not finished.
  std::chrono::steady_clock::time_point busy_until;
  std::map<const void*, int> streams_and_events;  // With their GPUs.
  std::vector<const void*> lost_at_a_reset;       // Their handles are never given out again.
  std::map<const void*, int> modules;
  std::size_t pools_and_user_objects = 0;
  int captures = 0;
  bool is_restored = false;  // Its kernels can then no longer be preempted.
  std::size_t calls = 0;
  std::vector<std::shared_ptr<Queue>> queues;  // Those of destroyed streams too.
  int calls_until_failure = 0;
  bool failure_injected = false;
};

State& state();

/// Aborts unless `kept`.
void require(bool kept, const char* rule);

/// The GPU of the calling thread's context.
int current_gpu();
int gpu_count();
int gpu_of(CUdevice ordinal);
bool can_be_peers();
bool is_another_machine();

/// What every entry point does around `body`: lock, check for a context, and count or fail.
enum class Needs { start, context, context_and_never_fails };
CUresult call(Needs needs, const std::function<CUresult()>& body);

/// For the calls that a capture on any thread forbids, unless this one has relaxed its mode.
void require_allowed_beside_captures();

/// With the lock held. A null stream is the default one.
void add_step(CUstream stream, const std::function<void()>& step);

/// Unlike other work, it runs by itself, since another process waits for it.
void launch_collective(Collective collective);

/// Call it without the lock.
void await_collectives();

std::size_t capacity();
std::size_t free_bytes(int gpu);

// For a process that has joined the others in FAKE_CUDA_PROCESSES; else they do nothing.
void join_processes();
void wait_while_locked();
void meet_workers_fault();
void publish_own_memory();
std::size_t free_beside_others();

/// A reservation with new memory mapped in it; 0 if the GPU is full.
CUdeviceptr map_new_memory(std::size_t bytes);
CUdeviceptr map_file(int fd, std::size_t bytes);
bool is_pinned(const void* address);

/// Null if nothing is mapped there.
const std::pair<const CUdeviceptr, Mapping>* mapping_around(CUdeviceptr address);
void write_device(CUdeviceptr target, const char* source, std::size_t bytes);
void read_device(char* target, CUdeviceptr source, std::size_t bytes);
void free_plain_allocation(CUdeviceptr address);
void forget_default_streams(int gpu);

/// Calls `visit(host view, bytes done, bytes)` for each mapped part of a device range.
void visit_device_range(CUdeviceptr address, std::size_t bytes, CUmemAccess_flags access,
                        const std::function<void(char*, std::size_t, std::size_t)>& visit);

}  // namespace fake_cuda

struct CUstream_st {
  std::shared_ptr<fake_cuda::Queue> queue = std::make_shared<fake_cuda::Queue>();
  int gpu = fake_cuda::current_gpu();
  std::uint64_t id = 0;
  std::shared_ptr<fake_cuda::Graph>* capture = nullptr;  // A CUgraph is one of these.
};

namespace fake_cuda {

CUstream_st& live_stream(CUstream stream);

}  // namespace fake_cuda
