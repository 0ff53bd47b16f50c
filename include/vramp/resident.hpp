#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "vramp/bundle.hpp"

// Resident bundles belong to the keeper, a background process, and outlive whoever loaded them.
// Every function here is safe to call from any thread and any process of the user.

namespace vramp {

struct BundleInfo {
  std::string name;
  std::string device;  ///< As this process knows it; the UUID if it cannot see the device.
  std::string device_uuid;
  std::filesystem::path source;
  std::uint64_t bytes = 0;  ///< Of its tensors.
  std::uint64_t tensors = 0;
  std::uint64_t generation = 0;  ///< 1, and one more each time the name gets other contents.
  std::uint64_t users = 0;       ///< Attached processes.
  bool parked = false;
};

struct LoadResult {
  BundleInfo bundle;
  bool reused = false;  ///< The same files were on the device already, so no tensor was read.
};

/// Makes the model at `path` resident as `name`, or, if that is empty, under a name taken from the
/// path. The bundle appears whole or not at all. Concurrent loads of one model read it once, and
/// its names share one copy. If `name` holds something else, that is replaced; processes attached
/// to it keep it until they let go.
LoadResult load(const std::filesystem::path& path, std::string_view name, Device& device,
                const LoadOptions& options = {});

/// Maps a resident bundle, read-only, without a copy. Throws Error (not_found, no_device).
Bundle attach(std::string_view name, const Deadline& deadline = {});

/// Frees a bundle's memory, and keeps its names. Throws Error (refused) if a process has it
/// attached, and (file_changed) if its files could not give it back.
BundleInfo park(std::string_view name, const Deadline& deadline = {});

/// Reads a parked bundle from its files again, as attach() also does. Throws Error (file_changed),
/// and leaves it parked, if they are not as they were.
BundleInfo wake(std::string_view name, const Deadline& deadline = {});

/// Sorted by name.
std::vector<BundleInfo> list_bundles(const Deadline& deadline = {});

/// Removes the name, a shared object's too, and returns what it held. The memory is freed once it
/// has no other name and no attached process. Throws Error (not_found).
BundleInfo drop(std::string_view name, const Deadline& deadline = {});

}  // namespace vramp
