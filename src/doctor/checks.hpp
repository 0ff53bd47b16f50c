#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace vramp::detail {

enum class Health {
  ok,
  limited,  ///< vramp works, but slower or without a GPU.
  failed,
};

std::string_view to_string(Health health);

struct Finding {
  Health status = Health::ok;
  std::string name;
  std::string detail;
  std::string fix{};
};

/// Tries each thing that vramp relies on. This starts a context on every GPU, and the keeper.
std::vector<Finding> examine_machine();

}  // namespace vramp::detail
