#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "vramp/device.hpp"
#include "vramp/op_error.hpp"

// NVIDIA's libcufile, which is opened on first use and stays. All is thread-safe, and throws Error
// with its OpError or errno.

namespace vramp::detail {

/// Which only vramp's drop-in for that library has.
inline constexpr const char* kDropInSymbol = "vramp_cufile_drop_in";

/// libcufile works in the calling thread's context. Null is the thread's GPU, or the first.
class InContext {
 public:
  explicit InContext(Device* gpu);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();

 private:
  Device& gpu_;
};

class GdsFile {
 public:
  /// `fd` must outlast this object.
  GdsFile(int fd, std::string name);
  GdsFile(const GdsFile&) = delete;
  GdsFile& operator=(const GdsFile&) = delete;
  ~GdsFile();

  /// `gpu` is null for host memory. `base` is where the buffer starts, and may have been
  /// registered.
  std::size_t transfer(Opcode opcode, Device* gpu, std::byte* base, std::span<std::byte> memory,
                       std::uint64_t offset) const;

 private:
  std::string name_;
  void* handle_ = nullptr;
};

void register_with_gds(Device* gpu, const void* buffer, std::size_t bytes);
void deregister_with_gds(Device* gpu, const void* buffer);

/// Its handle for dlsym, open and started.
void* gds_library();

}  // namespace vramp::detail
