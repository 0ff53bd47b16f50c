#pragma once

#include <functional>

#include "model/manifest.hpp"
#include "protocol/client.hpp"
#include "vramp/bundle.hpp"

// What all resident bundles have in common, wherever their bytes come from.

namespace vramp::detail {

/// The path as the keeper lists it, and as any process can use it.
std::string source_of(const std::filesystem::path& path);

/// Makes a region, has `fill` write the tensors to it, and publishes it. It does nothing if the
/// keeper says that there is no need. Returns whether it did.
bool publish_region(LoadClaim& claim, const std::string& name, std::size_t bytes, Device& device,
                    const Deadline& deadline, const std::function<Manifest(std::byte* base)>& fill);

/// Maps the storage, unless this process has it mapped already.
Bundle bundle_of(Attachment attachment);

}  // namespace vramp::detail
