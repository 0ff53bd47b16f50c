#pragma once

#include <string>
#include <string_view>

#include "vramp/error.hpp"

namespace vramp::detail {

/// Throws Error (invalid_file), with the remedy, if a file that begins with `start` is one of the
/// things that turn up in a model's place: a Git LFS pointer, a web page, a pickle, GGUF.
void refuse_foreign_file(std::string_view start, const std::string& file);

/// The error for a pickle checkpoint, which says how to convert it.
Error pickle_error(const std::string& file);

}  // namespace vramp::detail
