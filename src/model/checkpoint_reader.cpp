#include "model/checkpoint_reader.hpp"

#include <algorithm>
#include <array>
#include <new>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "format/safetensors.hpp"
#include "model/folder.hpp"
#include "model/loader.hpp"
#include "model/private_load.hpp"
#include "model/tensor_memory.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {
namespace {

/// The parts of the ranges whose targets are in `share`.
std::vector<FileRange> clipped(const std::vector<FileRange>& ranges, std::span<std::byte> share) {
  std::vector<FileRange> inside;
  for (const FileRange& range : ranges) {
    std::byte* const begin = std::max(range.target, share.data());
    std::byte* const end = std::min(range.target + range.bytes, share.data() + share.size());
    if (begin >= end) continue;
    inside.push_back({range.file, range.offset + static_cast<std::size_t>(begin - range.target),
                      static_cast<std::size_t>(end - begin), begin, range.padding});
  }
  return inside;
}

class HeapBlock final : public TensorMemory {
 public:
  explicit HeapBlock(std::size_t bytes)
      : bytes_(static_cast<std::byte*>(operator new(bytes, kAlignment))) {}
  ~HeapBlock() override { operator delete(bytes_, kAlignment); }

  [[nodiscard]] bool read_only() const noexcept override { return false; }
  [[nodiscard]] std::byte* address() const noexcept { return bytes_; }

 private:
  static constexpr std::align_val_t kAlignment{kTensorAlignment};

  std::byte* bytes_;
};

bool suits_the_heap(const TensorInfo& tensor, const Device& device, const LoadOptions& options) {
  return device.kind() == DeviceKind::host && options.tag.empty() && tensor.bytes < 2 * kMiB;
}

Bundle read_into_heap(const OpenCheckpoint& checkpoint, TensorInfo tensor, const Runs& runs,
                      Device& host) {
  const SourceFile& file = *checkpoint.files[tensor.file];
  auto block = std::make_shared<HeapBlock>(tensor.bytes);
  StridedBytes(file, runs).get(0, {block->address(), tensor.bytes});
  file.require_unchanged();
  Manifest manifest;
  manifest.push_back({std::move(tensor.name), tensor.dtype, std::move(tensor.shape), tensor.bytes});
  block->table = std::make_shared<TensorTable>(host, block->address(), std::move(manifest));
  block->end = 1;
  return Bundle({std::move(block)});
}

}  // namespace

CheckpointReader::CheckpointReader(std::filesystem::path path, Device& device)
    : path_(std::move(path)),
      device_(device),
      checkpoint_(naming_the_model(path_, [&] { return OpenCheckpoint::open(path_); })) {
  if (!checkpoint_.remote_files.empty()) {
    throw Error(Errc::invalid_argument, shown_path(path_),
                "a model at a URL can only be loaded whole", "Use load_file or load.");
  }
  if (device.kind() != DeviceKind::host) return;
  for (const auto& file : checkpoint_.files) file->keep_across_fork();
}

// A forked child has a host device of its own.
Device& CheckpointReader::device() const {
  return device_.kind() == DeviceKind::host ? Device::open("host") : device_;
}

std::vector<TensorInfo> CheckpointReader::tensors_at(std::size_t first, std::size_t end) const {
  const std::span all(info().tensors);
  if (first > end || end > all.size())
    throw Error(Errc::invalid_argument, path_, text("there are only {} tensors", all.size()));
  const auto chosen = all.subspan(first, end - first);
  return {chosen.begin(), chosen.end()};
}

Bundle CheckpointReader::read(std::size_t first, std::size_t end,
                              const LoadOptions& options) const {
  std::vector<TensorInfo> tensors = tensors_at(first, end);
  if (tensors.size() == 1 && suits_the_heap(tensors.front(), device_, options)) {
    const Runs whole{tensors.front().offset, tensors.front().bytes, {}};
    return read_into_heap(checkpoint_, std::move(tensors.front()), whole, device());
  }
  return make_private_bundle(
      checkpoint_, std::move(tensors), path_, device(), options,
      [&](const Layout& layout) { read_ranges(checkpoint_, layout.ranges, device(), options); });
}

Bundle CheckpointReader::read_slice(std::size_t position, std::span<const AxisRange> ranges,
                                    std::vector<std::int64_t> shape,
                                    const LoadOptions& options) const {
  TensorInfo slice = tensors_at(position, position + 1).front();
  const Runs runs = runs_of_slice(slice, ranges);
  slice.offset = runs.offset;
  slice.bytes = runs.run_bytes;
  for (const Runs::Axis& axis : runs.axes) slice.bytes *= axis.count;
  slice.shape = std::move(shape);
  if (tensor_bytes(slice.dtype, slice.shape) != slice.bytes)
    throw Error(Errc::invalid_argument, slice.name, "the shape is not that of the slice");

  if (suits_the_heap(slice, device_, options))
    return read_into_heap(checkpoint_, std::move(slice), runs, device());
  const auto gather = [&](const Layout& layout) {
    if (runs.axes.empty()) {
      read_ranges(checkpoint_, layout.ranges, device(), options);
      return;
    }
    const FileRange& whole = layout.ranges.front();
    StridedBytes source(*whole.file, runs);
    const std::array target{CopyRange{{whole.target, whole.bytes}}};
    Pipeline::of(device()).copy(Direction::upload, source, target, {.deadline = options.deadline});
    whole.file->require_unchanged();
  };
  return make_private_bundle(checkpoint_, {slice}, path_, device(), options, gather);
}

std::string CheckpointReader::sample() const {
  constexpr std::uint64_t kPlaces = 64;
  constexpr std::uint64_t kBytesAtEach = 256;
  const std::uint64_t spacing = std::max(info().bytes / kPlaces, kBytesAtEach);
  std::string bytes;
  std::uint64_t at = 0;
  for (const TensorInfo& tensor : info().tensors) {
    for (; at < tensor.bytes; at += spacing) {
      bytes += checkpoint_.files[tensor.file]->read_text(tensor.offset + at,
                                                         std::min(kBytesAtEach, tensor.bytes - at));
    }
    at -= tensor.bytes;
  }
  return bytes;
}

CheckpointReader::Share CheckpointReader::read_share(std::size_t index, std::size_t count,
                                                     const LoadOptions& options) const {
  if (index >= count)
    throw Error(Errc::invalid_argument, path_, text("there is no share {} of {}", index, count));
  const std::size_t bytes = region_bytes_for(info().tensors);
  const std::size_t share = round_up((bytes + count - 1) / count, kTensorAlignment);
  std::vector<std::size_t> bounds;
  for (std::size_t i = 0; i <= count; ++i) bounds.push_back(std::min(bytes, i * share));

  std::span<std::byte> memory;
  Bundle bundle = make_private_bundle(
      checkpoint_, info().tensors, path_, device(), options, [&](const Layout& layout) {
        memory = {layout.base, bytes};
        const auto own = memory.subspan(bounds[index], bounds[index + 1] - bounds[index]);
        read_ranges(checkpoint_, clipped(layout.ranges, own), device(), options);
      });
  return {std::move(bundle), memory, std::move(bounds)};
}

}  // namespace vramp::detail
