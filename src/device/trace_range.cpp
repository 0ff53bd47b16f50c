#include "device/trace_range.hpp"

#include <nvtx3/nvToolsExt.h>

namespace vramp::detail {
namespace {

nvtxDomainHandle_t trace_domain() {
  static auto* const domain = nvtxDomainCreateA("vramp");
  return domain;
}

}  // namespace

TraceRange::TraceRange(const char* name) noexcept {
  nvtxEventAttributes_t range{};
  range.version = NVTX_VERSION;
  range.size = sizeof range;
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = name;
  nvtxDomainRangePushEx(trace_domain(), &range);
}

TraceRange::~TraceRange() { nvtxDomainRangePop(trace_domain()); }

}  // namespace vramp::detail
