#pragma once

#include <memory>

#include "device/backend.hpp"
#include "device/cuda/driver.hpp"

namespace vramp::detail {

std::unique_ptr<BackendStream> make_cuda_stream(Context& context);
std::unique_ptr<NativeStream> borrow_cuda_stream(Context& context, CUstream stream);
std::unique_ptr<BackendEvent> make_cuda_event(Context& context);

/// As Backend::when_graph_is_gone. If it throws, `notify` is never called.
void tie_to_graph(Context& context, CUgraph graph, std::function<void()> notify);

}  // namespace vramp::detail
