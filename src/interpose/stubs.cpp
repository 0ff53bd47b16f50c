// Gives each of the driver's functions a stub that leads through the gate, and to its hook if any.

#include <bit>
#include <cstdio>
#include <map>

#include "agent/agent.hpp"
#include "agent/tenant.hpp"
#include "agent/visible_memory.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/mutex.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/discovery.hpp"
#include "device/gate.hpp"
#include "interpose/driver_symbol.hpp"
#include "interpose/hook.hpp"

#ifdef __x86_64__
// A stub names its Route. If that has no hook and the gate is open, these few instructions are the
// whole pass: after a launch little of it is in any cache, so each line that it touches counts.
// All else goes to vramp_from_stub.
asm(R"(
  .pushsection .text
  .balign 64
.Lvramp_pass:
  .cfi_startproc
  mov vramp_seat_offset(%rip), %rax
  mov %fs:(%rax), %rax
  test %rax, %rax
  jz 2f
  mov (%rax), %r10d  # Seat::passes
  or 8(%r11), %r10   # Route::run
  jnz 2f
  mov 16(%r11), %r10d  # Route::kind
  mov %r10d, (%rax)
  or %r10b, 6(%rax)  # Seat::used
  cmpb $0, 4(%rax)   # Seat::closed
  jne 1f
  push %rax
  .cfi_adjust_cfa_offset 8
  .rept 12           # StackWords
    push 104(%rsp)
    .cfi_adjust_cfa_offset 8
  .endr
  call *(%r11)       # Route::target
  add $96, %rsp
  .cfi_adjust_cfa_offset -96
  pop %rcx
  .cfi_adjust_cfa_offset -8
  movl $0, (%rcx)
  ret
1:
  movl $0, (%rax)
2:
  movq %r11, %xmm2
  jmp vramp_from_stub
  .cfi_endproc

  .balign 16
vramp_stubs:
  .set .Lvramp_route, 0
  .rept 4096
    endbr64
    lea vramp_routes + .Lvramp_route(%rip), %r11
    jmp .Lvramp_pass
    .balign 16
    .set .Lvramp_route, .Lvramp_route + 32
  .endr
  .popsection
)");
#else
asm(".pushsection .text\nvramp_stubs:\n.popsection");  // No preload library is built.
#endif

extern "C" [[gnu::visibility("hidden")]] void vramp_stubs();

namespace vramp::detail {
namespace {

constexpr std::size_t kStubs = 4096;  // The driver has about 1,500 functions.
constexpr std::size_t kStubBytes = 16;

struct alignas(32) Route {
  AnyDriverFunction target = nullptr;
  CUresult (*run)(const DriverCall&) = nullptr;
  PassKind kind = PassKind::work;
  bool has_stream_per_thread = false;
  const Hook* hook = nullptr;
};

static_assert(sizeof(Route) == 32 && offsetof(Route, kind) == 16 && offsetof(Seat, used) == 6 &&
              offsetof(Seat, closed) == 4 && sizeof(StackWords) == 96);

// These outlive a fork, as the stubs that the program holds do. Routes are only ever added.
[[gnu::used]] std::array<Route, kStubs> routes asm("vramp_routes");
[[gnu::used]] std::atomic<std::ptrdiff_t> seat_offset asm("vramp_seat_offset"){0};
std::atomic<std::size_t> routes_taken{0};

struct KnownStubs {
  Mutex mutex;
  std::map<std::tuple<void*, const Hook*, bool>, void*> by_route GUARDED_BY(mutex);
};

struct DriverStart {
  std::atomic<bool> has_happened{false};
};

void* stub_for(const DriverSymbol& symbol, void* function);

CUresult hook_start(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  try {
    open_memory_cap();
  } catch (const std::exception& error) {
    std::fputs(
        text("vramp: cannot keep to --memory, so CUDA does not start: {}\n", error.what()).c_str(),
        stderr);
    return CUDA_ERROR_OPERATING_SYSTEM;
  }
  process_local<DriverStart>().has_happened = true;
  try {
    start_agent(Gated::all);
    Tenant::start();
  } catch (const std::exception& error) {
    log(text("there is no agent, so only the driver can suspend this process: {}", error.what()));
  }
  return result;
}

/// The driver chooses the version of the function by the version of CUDA that the caller names.
CUresult hook_lookup(const DriverCall& call) {
  const CUresult result = call.proceed();
  void** const found = call.argument<void**>(1);
  if (result != CUDA_SUCCESS || *found == nullptr) return result;
  const int cuda_version = call.argument<int>(2);
  DriverSymbol symbol = DriverSymbol::chosen_for(call.argument<const char*>(0), cuda_version);
  symbol.has_stream_per_thread =
      (call.argument(3) & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  if (cuda_version > kNewestKnownCuda) {
    void* known = nullptr;
    DriverCall again = call;
    again.registers = {call.argument(0), reinterpret_cast<Word>(&known), kNewestKnownCuda,
                       call.argument(3)};
    if (again.proceed() != CUDA_SUCCESS || known != *found) symbol.versioned += "_unknown";
  }
  *found = stub_for(symbol, *found);
  return result;
}

/// Its arguments may differ from those that vramp knows, so it goes to the driver as it is.
CUresult hook_unknown_version(const DriverCall& call) {
  note_lasting_obstacle(kUnknownVersion);
  return call.proceed();
}

constexpr std::array kOwnHooks{
    Hook{"cuInit", hook_start},
    Hook{"cuGetProcAddress", hook_lookup},
    Hook{"cuGetProcAddress_v2", hook_lookup},
};
constexpr Hook kUnknownVersion{"an unknown version of a function", hook_unknown_version};

const Hook* find_hook(const DriverSymbol& symbol) {
  const Hook* found = nullptr;
  for (const auto table :
       {std::span<const Hook>(kOwnHooks), capture_hooks(), context_hooks(), copy_hooks(),
        event_hooks(), export_hooks(), free_hooks(), ipc_hooks(), memory_hooks(), mapping_hooks(),
        pointer_hooks(), pool_hooks(), query_hooks(), sharing_hooks()}) {
    for (const Hook& hook : table) {
      if (hook.symbol == symbol.versioned) return &hook;
      if (without_version(hook.symbol) == without_version(symbol.versioned))
        found = &kUnknownVersion;
    }
  }
  return found;
}

void* stub_for(const DriverSymbol& symbol, void* function) {
  // A process can ask for its own checkpoint's state, and resume itself.
  if (symbol.versioned.starts_with("cuCheckpoint")) return function;
  const Hook* hook = find_hook(symbol);
  auto& known = process_local<KnownStubs>();
  const MutexLock lock(known.mutex);
  void*& stub = known.by_route[{function, hook, symbol.has_stream_per_thread}];
  if (stub != nullptr) return stub;
  const std::size_t index = routes_taken++;
  if (index >= kStubs) {
    note_lasting_obstacle(kTooManyFunctions);
    return function;
  }
  routes[index] = {reinterpret_cast<AnyDriverFunction>(function),
                   hook != nullptr ? hook->run : nullptr,
                   hook != nullptr && hook->answer != nullptr ? PassKind::query : PassKind::work,
                   symbol.has_stream_per_thread, hook};
  return stub = reinterpret_cast<char*>(&vramp_stubs) + (index * kStubBytes);
}

CUresult run_hook(const Hook& hook, const DriverCall& call) {
  // Before cuInit, and in a forked child, the driver has its own error for each call.
  const bool is_early = hook.run == hook_start || hook.run == hook_lookup;
  if (!is_early && !process_local<DriverStart>().has_happened) return call.proceed();
  try {
    return hook.run(call);
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    log(text("{} failed: {}", hook.symbol, error.what()));
    return CUDA_ERROR_UNKNOWN;
  }
}

}  // namespace

// It reads more of the caller's stack than the caller may have passed.
extern "C" [[gnu::visibility("hidden"), gnu::used, gnu::no_sanitize("address", "thread")]] int
vramp_from_stub(Word first, Word second, Word third, Word fourth, Word fifth, Word sixth,
                double first_float, double second_float, double stub, StackWords stack) {
  const Route& route = *std::bit_cast<const Route*>(stub);
  const DriverCall call{{first, second, third, fourth, fifth, sixth},
                        {first_float, second_float},
                        stack,
                        route.target,
                        route.has_stream_per_thread};
  // Read here: ThreadSanitizer cannot see the jump that orders this after the route's making.
  const PassKind kind = route.kind;
  std::optional<GatePass> pass(std::in_place, kind);
  if (!pass->granted() && kind == PassKind::query) {
    if (const auto answer = route.hook->answer(call)) return *answer;
    pass.emplace();
  }
  if (!pass->granted()) return CUDA_ERROR_DEINITIALIZED;
  copy_seat_to(*reinterpret_cast<Seat**>(thread_pointer() + seat_offset));
  return route.run != nullptr ? run_hook(*route.hook, call) : call.proceed();
}

// The preload library enters libvramp here.
extern "C" void* vramp_private_intercept(const char* name, void* function,
                                         std::ptrdiff_t spare_word) {
  if (is_own_lookup()) return function;
  if (std::string_view(name).starts_with("nvml")) return hooked_nvml_function(name, function);
  note_gate_covers_program();
  seat_offset = spare_word;
  void* stub = nullptr;  // Without one, the program sees a driver that lacks the function.
  failure_of([&] { stub = stub_for(DriverSymbol::named(name), function); });
  return stub;
}

static_assert(std::is_same_v<decltype(&vramp_private_intercept), Interceptor>);

}  // namespace vramp::detail
