#pragma once

#include <optional>

#include "protocol/room.hpp"
#include "saving/manifest.hpp"

// What has to hold before anything of an image runs. Each function throws an Error that names what
// does not.

namespace vramp::detail {

/// Returns which of this machine's GPUs takes the place of each saved one; nothing if all are the
/// same.
GpuMoves match_gpus(const GpuInventory& saved, const GpuInventory& present);

/// A file with another stamp is read, since a copy of it is as good.
void require_unchanged(const std::vector<CheckedFile>& dependencies);

/// The keeper puts others to sleep for that room if need be, and keeps it while the result exists.
std::optional<RoomClaim> claim_room_for(const std::vector<SavedMember>& members);

}  // namespace vramp::detail
