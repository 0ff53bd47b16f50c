#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "model/manifest.hpp"
#include "share/lease.hpp"
#include "vramp/region.hpp"

namespace vramp::detail {

/// What a Bundle and its Tensors share.
struct BundleContents {
  BundleContents(Region memory, Manifest tensors, std::unique_ptr<Lease> keepers_lease = nullptr)
      : lease(std::move(keepers_lease)), region(std::move(memory)), manifest(std::move(tensors)) {}

  std::unique_ptr<Lease> lease;  ///< Null unless attached. It outlasts the mapping.
  Region region;
  Manifest manifest;

  mutable std::once_flag indexed;  ///< By the first lookup; most callers only iterate.
  mutable std::unordered_map<std::string_view, std::size_t> by_name;
};

}  // namespace vramp::detail
