#pragma once

#include <optional>

#include "protocol/tenancy.hpp"

namespace vramp::detail {

/// What `vramp run` tells every process of its tree, through the environment.
struct RunSettings {
  std::uint64_t tree = 0;
  std::string name;
  std::int64_t idle_ms = kNever;
  std::int64_t timeout_ms = 30'000;
  std::string folder;
  std::uint8_t keep_context = 0;
  std::uint8_t keep_copy = 0;

  static auto fields(auto& self) {
    return std::tie(self.tree, self.name, self.idle_ms, self.timeout_ms, self.folder,
                    self.keep_context, self.keep_copy);
  }

  void put_in_environment() const;

  /// If the variable is missing or damaged, those of a tree of one that is never suspended.
  static RunSettings from_environment();
};

}  // namespace vramp::detail
