#pragma once

#include <span>
#include <string>

#include "base/descriptor.hpp"
#include "vramp/device.hpp"

// The driver's older way of sharing, which is the only one for memory from cudaMalloc.

namespace vramp::detail {

/// For as long as a process shares in this way, it holds a memory file of this name, by which a
/// suspension knows to refuse. Make it before the handle.
inline constexpr const char* kLegacyIpcLabel = "vramp-legacy-ipc";
inline Descriptor mark_legacy_ipc() { return create_memory_file(kLegacyIpcLabel, 0); }

struct LegacyExport {
  Device* gpu = nullptr;
  std::string handle;      ///< The bytes of a CUipcMemHandle, which is for a whole allocation.
  std::size_t offset = 0;  ///< Of the address in that.
  std::size_t bytes = 0;   ///< From there to the end.
};

/// Throws Error (invalid_argument) for host memory, and (refused) for what has no such handle.
LegacyExport export_legacy_memory(const void* address);

/// The bytes of a CUipcEventHandle.
std::string export_legacy_event(void* event);

/// Another process's allocation. Destruction waits for the GPU.
class LegacyMapping {
 public:
  LegacyMapping(Device& gpu, const std::string& handle);
  LegacyMapping(const LegacyMapping&) = delete;
  LegacyMapping& operator=(const LegacyMapping&) = delete;
  ~LegacyMapping();

  [[nodiscard]] std::byte* start() const noexcept { return start_; }

 private:
  Device& gpu_;
  std::byte* start_ = nullptr;
  std::span<std::byte> region_;  // Empty unless the exporter is under `vramp run`.
};

}  // namespace vramp::detail
