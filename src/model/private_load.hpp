#pragma once

#include <functional>

#include "model/loader.hpp"

namespace vramp::detail {

/// Allocates `tensors`, which are in the files of `checkpoint`, from the device's manager, and has
/// `fill` put their bytes in. Its errors name the model at `path`, and leave nothing allocated.
Bundle make_private_bundle(const OpenCheckpoint& checkpoint, std::vector<TensorInfo> tensors,
                           const std::filesystem::path& path, Device& device,
                           const LoadOptions& options,
                           const std::function<void(const Layout&)>& fill);

}  // namespace vramp::detail
