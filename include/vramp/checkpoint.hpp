#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "vramp/dtype.hpp"

namespace vramp {

struct TensorInfo {
  std::string name;
  DType dtype = DType::u8;
  std::vector<std::int64_t> shape;
  std::uint64_t bytes = 0;
  std::size_t file = 0;      ///< An index into CheckpointInfo::files.
  std::uint64_t offset = 0;  ///< From the start of that file.
};

struct FileInfo {
  std::filesystem::path path;
  std::uint64_t bytes = 0;
  std::map<std::string, std::string> metadata;
};

struct CheckpointInfo {
  std::vector<FileInfo> files;
  std::vector<TensorInfo> tensors;  ///< By file, then by offset. Names are unique.
  std::uint64_t bytes = 0;          ///< Of all tensors.
};

/// What loading `path` would give, from the headers alone. `path` is a safetensors file, an index,
/// or a model folder. Throws Error, naming the file at fault, for whatever loading would refuse.
CheckpointInfo inspect(const std::filesystem::path& path);

}  // namespace vramp
