// Where the preload library enters libvramp.

#include "base/log.hpp"
#include "base/text.hpp"
#include "device/forwarding.hpp"
#include "memory/program_heap.hpp"
#include "process/agent.hpp"
#include "process/tenant.hpp"

namespace vramp::detail {
namespace {

ProgramMemory& program_heap() { return process_local<ProgramHeap>(); }

void on_driver_start() {
  try {
    start_agent(Gated::all);
    Tenant::start();
  } catch (const std::exception& error) {
    log(text("there is no agent, so only the driver can suspend this process: {}", error.what()));
  }
}

constexpr InterceptionClient kPreloadClient{program_heap, on_driver_start};

}  // namespace

extern "C" void* vramp_private_intercept(const char* name, void* function,
                                         std::ptrdiff_t spare_word) {
  return intercept(name, function, spare_word, kPreloadClient);
}

static_assert(std::is_same_v<decltype(&vramp_private_intercept), Interceptor>);

}  // namespace vramp::detail
