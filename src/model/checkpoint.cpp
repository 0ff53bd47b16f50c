#include "vramp/checkpoint.hpp"

#include <algorithm>

#include "base/record.hpp"
#include "base/text.hpp"
#include "format/index.hpp"
#include "format/json_events.hpp"
#include "format/namesakes.hpp"
#include "format/safetensors.hpp"
#include "model/conversion.hpp"
#include "model/folder.hpp"
#include "model/open_checkpoint.hpp"
#include "model/remote_checkpoint.hpp"
#include "remote/url.hpp"

namespace vramp {
namespace detail {
namespace {

/// Opens the file, and adds those of its tensors that are `wanted`.
template <class Wanted>
void add_file(OpenCheckpoint& checkpoint, const std::filesystem::path& path,
              const std::string& prefix, Wanted wanted) {
  const SourceFile& file = *checkpoint.files.emplace_back(std::make_unique<SourceFile>(path));
  add_tensors_of_file(
      checkpoint.info, path, file.stamp().bytes, prefix,
      [&](std::uint64_t offset, std::size_t bytes) { return file.read_text(offset, bytes); },
      wanted);
}

void add_indexed(OpenCheckpoint& checkpoint, const Component& component) {
  ShardIndex index(read_small_file(component.index), component.index);
  for (const std::string& shard : index.shards()) {
    const auto path = component.index.parent_path() / shard;
    std::error_code left_for_open_to_report;
    if (std::filesystem::symlink_status(path, left_for_open_to_report).type() ==
        std::filesystem::file_type::not_found) {
      throw Error(Errc::not_found, path,
                  text("the shard {} is missing, which the index {} lists", quote(path.native()),
                       quote(component.index.native())),
                  "Download the model again.");
    }
    add_file(checkpoint, path, component.prefix,
             [&](const std::string& name) { return index.takes(shard, name); });
    index.require_complete(shard, path);
  }
}

void require_unique_names(const CheckpointInfo& info, const std::filesystem::path& path) {
  if (info.files.size() < 2) return;
  const auto last = last_namesakes(info.tensors);
  for (std::size_t i = 0; i < last.size(); ++i) {
    if (last[i] == i) continue;
    const auto file_of = [&](std::size_t tensor) {
      return quote(info.files[info.tensors[tensor].file].path.native());
    };
    throw invalid_file(path,
                       text("is ambiguous: tensor {} is in both {} and {}, and no index decides "
                            "between them",
                            quote(info.tensors[i].name), file_of(i), file_of(last[i])),
                       "Name the file to load, or add an index.");
  }
}

OpenCheckpoint open_local_checkpoint(const std::filesystem::path& path,
                                     const std::string& variant) {
  OpenCheckpoint checkpoint;
  for (const Component& component : find_components(path, variant)) {
    if (!component.index.empty()) add_indexed(checkpoint, component);
    for (const auto& file : component.files) {
      add_file(checkpoint, file, component.prefix, [](const std::string&) { return true; });
    }
  }
  checkpoint.location = real_location(path);
  return checkpoint;
}

}  // namespace

void add_tensors_of_file(
    CheckpointInfo& info, const std::filesystem::path& path, std::uint64_t file_bytes,
    const std::string& prefix,
    const std::function<std::string(std::uint64_t offset, std::size_t bytes)>& read,
    const std::function<bool(const std::string& name)>& wanted) {
  const std::uint64_t json_bytes =
      header_length(read(0, std::min(file_bytes, kSniffBytes)), file_bytes, path);
  const std::uint64_t data = kLengthBytes + json_bytes;
  Header header = parse_header(read(kLengthBytes, json_bytes), file_bytes - data, path);

  if (info.tensors.empty()) info.tensors.reserve(header.tensors.size());
  for (HeaderEntry& entry : header.tensors) {
    if (!wanted(entry.name)) continue;
    entry.name.insert(0, prefix);
    info.tensors.push_back({std::move(entry.name), entry.dtype, std::move(entry.shape),
                            entry.end - entry.begin, info.files.size(), data + entry.begin});
    info.bytes += entry.end - entry.begin;
  }
  info.files.push_back({path, file_bytes, std::move(header.metadata)});
}

OpenCheckpoint OpenCheckpoint::open(const std::filesystem::path& path, const Reading& reading) {
  require_no_nul(shown_path(path));
  OpenCheckpoint checkpoint = is_url(path.native()) ? open_remote_checkpoint(path, reading.variant)
                                                    : open_local_checkpoint(path, reading.variant);
  require_unique_names(checkpoint.info, shown_path(path));
  checkpoint.reading.variant = reading.variant;
  if (reading.dtype.empty()) return checkpoint;
  const DType to = parse_conversion_type(reading.dtype);
  if (std::ranges::any_of(checkpoint.info.tensors,
                          [&](const TensorInfo& one) { return converts(one.dtype, to); }))
    checkpoint.reading.dtype = name_of_conversion_type(to);
  return checkpoint;
}

std::vector<TensorInfo> OpenCheckpoint::tensors_on_device() const {
  std::vector<TensorInfo> tensors = info.tensors;
  if (reading.dtype.empty()) return tensors;
  const DType to = parse_conversion_type(reading.dtype);
  for (TensorInfo& tensor : tensors) {
    if (!converts(tensor.dtype, to)) continue;
    tensor.bytes = converted_bytes(tensor.dtype, tensor.bytes, to);
    tensor.dtype = to;
  }
  return tensors;
}

std::uint64_t OpenCheckpoint::bytes_on_device() const {
  if (reading.dtype.empty()) return info.bytes;
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : tensors_on_device()) bytes += tensor.bytes;
  return bytes;
}

std::string OpenCheckpoint::fingerprint() const {
  std::string facts;
  protozero::pbf_writer writer(facts);
  for (const auto& file : files) record_encoding::put(writer, 1, file->stamp());
  for (const auto& file : remote_files) record_encoding::put(writer, 8, file->identity());
  for (const TensorInfo& tensor : info.tensors) {
    record_encoding::put(writer, 2, tensor.name);
    record_encoding::put(writer, 3, tensor.dtype);
    record_encoding::put(writer, 4, tensor.shape);
    record_encoding::put(writer, 5, tensor.file);
    record_encoding::put(writer, 6, tensor.offset);
  }
  if (!reading.dtype.empty()) record_encoding::put(writer, 7, reading.dtype);
  return hex_hash(facts);
}

}  // namespace detail

CheckpointInfo inspect(const std::filesystem::path& path) {
  return detail::OpenCheckpoint::open(path).info;
}

}  // namespace vramp
