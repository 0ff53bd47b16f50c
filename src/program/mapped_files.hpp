#pragma once

#include <cstddef>
#include <span>

namespace vramp::detail {

/// Call it after the program has copied `source` to `device`. If the source is a mapping of a file,
/// as the weights of most engines are, it notes that file as the bytes' origin. Thread-safe.
void note_upload(std::span<std::byte> device, const std::byte* source) noexcept;

}  // namespace vramp::detail
