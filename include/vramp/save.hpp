#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "vramp/deadline.hpp"
#include "vramp/dtype.hpp"

namespace vramp {

/// A dense, row-major array in any GPU's memory or the host's. It owns nothing.
struct TensorView {
  std::string name;
  DType dtype = DType::u8;
  std::vector<std::int64_t> shape;
  const void* data = nullptr;
};

struct SaveOptions {
  std::map<std::string, std::string> metadata{};

  /// Also waits for the disk, so that the machine's crash too leaves the old file or the new.
  bool sync = false;
  Deadline deadline{};
};

/// Writes a safetensors file. After a failure or a kill, `path` is the old file or the new one,
/// whole. A link at `path` is replaced, not followed. It does not wait for the caller's streams.
void save_file(std::span<const TensorView> tensors, const std::filesystem::path& path,
               const SaveOptions& options = {});

}  // namespace vramp
