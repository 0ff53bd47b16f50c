#include "vramp/version.hpp"

namespace vramp {

std::string_view version() noexcept { return VRAMP_VERSION; }

}  // namespace vramp
