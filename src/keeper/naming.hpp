#pragma once

#include <optional>

#include "keeper/catalog.hpp"

namespace vramp::detail {

/// Sets the name that a load gets under Naming::choose.
void choose_name(const Catalog& catalog, BundleRecord& wanted);

/// Why a load or an offer cannot have `name`, if there is a reason. A bundle may replace a bundle,
/// but not a shared object.
std::optional<Failure> obstacle_to_naming(const Catalog& catalog, const std::string& name);

}  // namespace vramp::detail
