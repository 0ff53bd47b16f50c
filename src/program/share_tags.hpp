#pragma once

#include <optional>

#include "device/cuda/share.hpp"

// A descriptor that a program exports carries the key of its share, as a read lock whose range
// spells that key. Such a lock belongs to the open file, so it arrives wherever the program sends
// the descriptor, and it means nothing to the driver.

namespace vramp::detail {

void tag_descriptor(int fd, ShareKey key);

/// Nothing if it has no tag.
std::optional<ShareKey> tag_of_descriptor(int fd);

/// A descriptor would keep its memory on the GPU. So each one of this process's shares that the
/// program still has open becomes an empty file with the same tag, which vramp imports as before.
void empty_tagged_descriptors();

}  // namespace vramp::detail
