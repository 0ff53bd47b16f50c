// Gives each of the driver's functions a stub that leads through the gate, and to its hook if any.

#include "device/interception.hpp"

#include <bit>
#include <map>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/hook.hpp"
#include "device/discovery.hpp"
#include "device/gate.hpp"

#ifdef __x86_64__
asm(".pushsection .text\n"
    ".balign 16\n"
    "vramp_stubs:\n"
    ".set .Lvramp_stub, 0\n"
    ".rept 4096\n"
    "  endbr64\n"
    "  movl $.Lvramp_stub, %r11d\n"
    "  jmp .Lvramp_stub_tail\n"
    "  .balign 16\n"
    "  .set .Lvramp_stub, .Lvramp_stub + 1\n"
    ".endr\n"
    ".Lvramp_stub_tail:\n"
    "  movq %r11, %xmm2\n"
    "  jmp vramp_from_stub\n"
    ".popsection");
#else
asm(".pushsection .text\nvramp_stubs:\n.popsection");  // No preload library is built.
#endif

extern "C" [[gnu::visibility("hidden")]] void vramp_stubs();

namespace vramp::detail {
namespace {

constexpr std::size_t kStubs = 4096;  // The driver has about 1,500 functions.
constexpr std::size_t kStubBytes = 16;
constexpr int kFirstWideVersion = 3020;

struct Route {
  AnyDriverFunction target = nullptr;
  const Hook* hook = nullptr;
};

// These outlive a fork, as the stubs that the program holds do. Routes are only ever added.
std::array<Route, kStubs> routes;
std::atomic<std::size_t> routes_taken{0};
std::atomic<const InterceptionClient*> the_client{nullptr};

struct KnownStubs {
  std::mutex mutex;
  std::map<std::pair<void*, const Hook*>, void*> by_route;
};

void* stub_for(std::string_view name, bool wide, void* function);

CUresult hook_start(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) interception_client().driver_started();
  return result;
}

CUresult hook_lookup(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (void** found = call.argument<void**>(1); result == CUDA_SUCCESS && *found != nullptr) {
    *found =
        stub_for(call.argument<const char*>(0), call.argument<int>(2) >= kFirstWideVersion, *found);
  }
  return result;
}

constexpr std::array kOwnHooks{Hook{"cuInit", hook_start}, Hook{"cuGetProcAddress", hook_lookup}};

const Hook* find_hook(std::string_view name, bool wide) {
  for (const auto table : {std::span<const Hook>(kOwnHooks), context_hooks(), memory_hooks(),
                           mapping_hooks(), sharing_hooks()}) {
    for (const Hook& hook : table) {
      if (hook.name == name) return wide || !hook.wide_only ? &hook : nullptr;
    }
  }
  return nullptr;
}

void* stub_for(std::string_view name, bool wide, void* function) {
  // A process can ask for its own checkpoint's state, and resume itself.
  if (name.starts_with("cuCheckpoint")) return function;
  const Hook* hook = find_hook(name.substr(0, name.find('_')), wide);
  auto& known = process_local<KnownStubs>();
  const std::scoped_lock lock(known.mutex);
  void*& stub = known.by_route[{function, hook}];
  if (stub != nullptr) return stub;
  const std::size_t index = routes_taken++;
  if (index >= kStubs) {
    note_lasting_obstacle("more of the driver's functions than vramp can follow");
    return function;
  }
  routes[index] = {reinterpret_cast<AnyDriverFunction>(function), hook};
  return stub = reinterpret_cast<char*>(&vramp_stubs) + (index * kStubBytes);
}

CUresult run_hook(const Hook& hook, const DriverCall& call) {
  try {
    return hook.run(call);
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    log(text("{} failed: {}", hook.name, error.what()));
    return CUDA_ERROR_UNKNOWN;
  }
}

}  // namespace

// It reads more of the caller's stack than the caller may have passed.
extern "C" [[gnu::visibility("hidden"), gnu::used, gnu::no_sanitize("address", "thread")]] int
vramp_from_stub(Word first, Word second, Word third, Word fourth, Word fifth, Word sixth,
                double first_float, double second_float, double stub, StackWords stack) {
  const Route& route = routes[std::bit_cast<Word>(stub)];
  const DriverCall call{{first, second, third, fourth, fifth, sixth},
                        {first_float, second_float},
                        stack,
                        route.target};
  const GatePass pass;
  if (!pass.granted()) return CUDA_ERROR_DEINITIALIZED;
  return route.hook != nullptr ? run_hook(*route.hook, call) : call.proceed();
}

void* intercept(const char* name, void* function, const InterceptionClient& client) noexcept {
  if (is_own_lookup()) return function;
  the_client = &client;
  const std::string_view symbol = name;
  void* stub = nullptr;  // Without one, the program sees a driver that lacks the function.
  failure_of(
      [&] { stub = stub_for(symbol, symbol.find("_v") != std::string_view::npos, function); });
  return stub;
}

const InterceptionClient& interception_client() { return *the_client; }

const Driver& started_driver() { return context_of(survey_gpus().gpus.at(0)->backend()).driver(); }

}  // namespace vramp::detail
