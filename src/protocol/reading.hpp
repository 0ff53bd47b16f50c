#pragma once

#include <string>

#include "base/fields.hpp"

namespace vramp::detail {

/// How a model's files become a bundle. By default it has the plain weights, as they are stored.
struct Reading {
  std::string variant{};  ///< As in "model.fp16.safetensors".
  std::string dtype{};    ///< Floating-point tensors are converted to it: "bfloat16".
  std::string form{};     ///< Only for what a library has derived; see model/kept.hpp.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.variant), field(2, self.dtype), field(3, self.form));
  }
};

}  // namespace vramp::detail
