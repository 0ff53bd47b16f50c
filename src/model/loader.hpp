#pragma once

#include "model/manifest.hpp"
#include "model/open_checkpoint.hpp"
#include "transfer/plan.hpp"
#include "vramp/bundle.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

/// The size of the region that holds the tensors, each aligned.
std::size_t region_bytes_for(std::span<const TensorInfo> tensors);

/// Where tensors go in such a region, and where each comes from.
struct Layout {
  std::byte* base = nullptr;
  Manifest manifest;
  std::vector<FileRange> ranges;
};

/// `tensors` are in the files of `checkpoint`.
Layout lay_out(const OpenCheckpoint& checkpoint, std::vector<TensorInfo> tensors, std::byte* base);

/// Throws Error (file_changed) if a file was written to before the last byte was in.
void read_ranges(const OpenCheckpoint& checkpoint, std::span<const FileRange> ranges,
                 Device& device, const LoadOptions& options);

/// Adds "cannot load `path`" to an error that is not about one of its files already.
void name_the_model(Error& error, const std::filesystem::path& path);

/// Runs `load`, and makes sure that an Error from it says which model it is about.
template <class Load>
auto naming_the_model(const std::filesystem::path& path, Load load) {
  try {
    return load();
  } catch (Error& error) {
    name_the_model(error, path);
    throw;
  }
}

}  // namespace vramp::detail
