#include "model/loader.hpp"

#include <map>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "device/trace_range.hpp"
#include "io/gds_reads.hpp"
#include "model/folder.hpp"
#include "model/remote_checkpoint.hpp"
#include "snapshot/origins.hpp"
#include "transfer/pinned_reads.hpp"

namespace vramp::detail {
namespace {

/// Host pages are taken as they are written, so others can take the room that was free at the
/// start. Giving up is better than meeting the kernel's out-of-memory killer.
void require_room_for_the_rest(const Device& host, std::uint64_t done, std::uint64_t total) {
  if (done == total) return;
  const std::uint64_t free = host.memory().free;
  if (total - done > free) throw OutOfMemory(host.name(), total, done + free);
}

void note_origins(std::span<const FileRange> ranges) {
  std::map<const SourceFile*, std::string> real_paths;
  for (const FileRange& range : ranges) {
    if (range.bytes < kSmallestOrigin) continue;
    std::string& path = real_paths[range.file];
    std::error_code gone;
    if (path.empty()) path = std::filesystem::canonical(range.file->path(), gone);
    if (!gone) note_origin({{range.target, range.bytes}, path, range.offset});
  }
}

}  // namespace

std::size_t region_bytes_for(std::span<const TensorInfo> tensors) {
  std::size_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += round_up(tensor.bytes, kTensorAlignment);
  return bytes;
}

Layout lay_out(const OpenCheckpoint& checkpoint, std::vector<TensorInfo> tensors, std::byte* base) {
  Layout layout{base, {}, {}};
  layout.manifest.reserve(tensors.size());
  layout.ranges.reserve(tensors.size());
  std::size_t offset = 0;
  for (TensorInfo& tensor : tensors) {
    const std::size_t padded = round_up(tensor.bytes, kTensorAlignment);
    const SourceFile* file =
        checkpoint.files.empty() ? nullptr : checkpoint.files[tensor.file].get();
    layout.ranges.push_back(
        {file, tensor.offset, tensor.bytes, base + offset, padded - tensor.bytes, tensor.file});
    // An empty tensor could otherwise point just past the region, at no device's memory.
    layout.manifest.push_back({std::move(tensor.name), tensor.dtype, std::move(tensor.shape),
                               tensor.bytes, tensor.bytes == 0 ? 0 : offset});
    offset += padded;
  }
  return layout;
}

void read_ranges(const OpenCheckpoint& checkpoint, std::span<const FileRange> ranges,
                 Device& device, const LoadOptions& options) {
  const TraceRange range("load");
  const auto watch = [&](std::uint64_t done, std::uint64_t total) {
    if (device.kind() == DeviceKind::host) require_room_for_the_rest(device, done, total);
    if (options.progress) options.progress(done, total);
  };
  if (!checkpoint.remote_files.empty()) {
    download_ranges(checkpoint, ranges, device, {options.deadline, watch});
    return;
  }
  if (device.kind() == DeviceKind::cuda && gds_setting()) {
    read_by_gds(device, ranges, {options.deadline, watch});
    log("read by libcufile");
  } else {
    const std::vector<FileRange> rest = read_by_pinning(
        device, ranges, PipelineOptions::for_this_process(), {options.deadline, watch});
    const std::uint64_t pinned = bytes_in(ranges) - bytes_in(rest);
    const ReadReport report = Pipeline::of(device).read(
        rest, {options.deadline, [&](std::uint64_t done, std::uint64_t total) {
                 watch(pinned + done, pinned + total);
               }});
    if (pinned > 0) log(text("read {} by pinning the page cache", human_bytes(pinned)));
    log(text("read {} through the page cache and {} by O_DIRECT",
             human_bytes(report.bytes_buffered), human_bytes(report.bytes_direct)));
  }
  for (const auto& file : checkpoint.files) file->require_unchanged();
  options.deadline.check("the load to finish");
  note_origins(ranges);
}

void name_the_model(Error& error, const std::filesystem::path& path) {
  if (error.code() == Errc::invalid_file || error.subject().starts_with(shown_path(path))) return;
  error.add_context(text("cannot load {}", quote(shown_path(path))));
}

}  // namespace vramp::detail
