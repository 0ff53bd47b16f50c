#include "model/loader.hpp"

#include "base/log.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {

std::size_t region_bytes_for(const CheckpointInfo& info) {
  std::size_t bytes = 0;
  for (const TensorInfo& tensor : info.tensors) bytes += round_up(tensor.bytes, kTensorAlignment);
  return bytes;
}

Manifest read_tensors(OpenCheckpoint checkpoint, const Region& region, const LoadOptions& options) {
  Manifest manifest;
  std::vector<FileRange> ranges;
  manifest.reserve(checkpoint.info.tensors.size());
  ranges.reserve(checkpoint.info.tensors.size());
  std::size_t offset = 0;
  for (TensorInfo& tensor : checkpoint.info.tensors) {
    const std::size_t padded = round_up(tensor.bytes, kTensorAlignment);
    ranges.push_back({checkpoint.files[tensor.file].get(), tensor.offset, tensor.bytes,
                      region.data() + offset, padded - tensor.bytes});
    // An empty tensor could otherwise point just past the region, at no device's memory.
    manifest.push_back({std::move(tensor.name), tensor.dtype, std::move(tensor.shape), tensor.bytes,
                        tensor.bytes == 0 ? 0 : offset});
    offset += padded;
  }
  const ReadReport report =
      Pipeline::of(region.device()).read(ranges, {options.deadline, options.progress});
  for (const auto& file : checkpoint.files) file->require_unchanged();
  options.deadline.check("the load to finish");
  log(text("read {} through the page cache and {} by O_DIRECT", human_bytes(report.bytes_buffered),
           human_bytes(report.bytes_direct)));
  return manifest;
}

void name_the_model(Error& error, const std::filesystem::path& path) {
  if (error.code() == Errc::invalid_file || error.subject().starts_with(path.native())) return;
  error.add_context(text("cannot load {}", quote(path.native())));
}

}  // namespace vramp::detail
