#include "vramp/save.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "base/failure.hpp"
#include "base/replacement.hpp"
#include "base/text.hpp"
#include "device/trace_range.hpp"
#include "format/safetensors.hpp"
#include "io/buffers.hpp"
#include "io/open_file.hpp"
#include "transfer/pipeline.hpp"

namespace vramp {
namespace detail {
namespace {

Error unsavable(const std::string& name, std::string_view reason) {
  return {Errc::invalid_argument, name, text("{} {}", quote(name), reason)};
}

void require_savable(std::span<const TensorView> tensors, const SaveOptions& options) {
  std::set<std::string_view> names;
  for (const TensorView& tensor : tensors) {
    if (!is_utf8(tensor.name)) throw unsavable(tensor.name, "is not UTF-8");
    if (tensor.name == "__metadata__") throw unsavable(tensor.name, "cannot be a tensor's name");
    if (!names.insert(tensor.name).second) throw unsavable(tensor.name, "names two tensors");
    if (std::ranges::any_of(tensor.shape, [](std::int64_t extent) { return extent < 0; }) ||
        !tensor_bytes(tensor.dtype, tensor.shape)) {
      throw unsavable(tensor.name,
                      text("cannot be {} {}", to_string(tensor.dtype), shape_text(tensor.shape)));
    }
  }
  for (const auto& [key, value] : options.metadata) {
    if (!is_utf8(key) || !is_utf8(value)) throw unsavable(key, "has metadata that is not UTF-8");
  }
}

/// The order in which the reference library writes types. The widest come first, which leaves every
/// tensor aligned.
constexpr std::array kTypesInFileOrder{
    DType::u64,     DType::i64,         DType::f64,         DType::c64,     DType::f32,
    DType::u32,     DType::i32,         DType::bf16,        DType::f16,     DType::u16,
    DType::i16,     DType::f8_e5m2fnuz, DType::f8_e4m3fnuz, DType::f8_e8m0, DType::f8_e4m3,
    DType::f8_e5m2, DType::i8,          DType::u8,          DType::f6_e3m2, DType::f6_e2m3,
    DType::f4,      DType::boolean};

/// By type and then by name, so that the same tensors give the same file in whatever order they
/// come.
std::vector<const TensorView*> in_file_order(std::span<const TensorView> tensors) {
  std::vector<const TensorView*> ordered;
  for (const TensorView& tensor : tensors) ordered.push_back(&tensor);
  std::ranges::sort(ordered, {}, [](const TensorView* tensor) {
    return std::pair(std::ranges::find(kTypesInFileOrder, tensor->dtype),
                     std::string_view(tensor->name));
  });
  return ordered;
}

void save_tensors(std::span<const TensorView> tensors, const std::filesystem::path& path,
                  const SaveOptions& options) {
  const TraceRange trace("save");
  require_no_nul(path);
  require_savable(tensors, options);
  Header header{{}, options.metadata};
  std::map<Device*, std::vector<CopyRange>> ranges;
  std::uint64_t end = 0;
  for (const TensorView* tensor : in_file_order(tensors)) {
    const std::uint64_t bytes = tensor_bytes(tensor->dtype, tensor->shape).value_or(0);
    header.tensors.push_back({tensor->name, tensor->dtype, tensor->shape, end, end + bytes});
    if (bytes == 0) continue;
    while_trying(quote(tensor->name), [&] {
      const BufferExtent buffer = BufferExtent::of_allocation(tensor->data);
      ranges[&buffer.device()].push_back({buffer.slice(0, bytes), end, true});
    });
    end += bytes;
  }
  const std::string start = encode_header(header);
  if (start.size() - kLengthBytes > kHeaderLimit)
    throw unsavable(path, "would have a header that is longer than any reader allows");

  Replacement replacement(path, start.size() + end);
  OpenFile file(replacement.descriptor().get(), path, Engine::vramp);
  file.put(0, bytes_of(start));
  for (auto& [device, of_device] : ranges) {
    for (CopyRange& range : of_device) range.offset += start.size();
    Pipeline::of(*device).copy(Direction::download, file, of_device,
                               {.deadline = options.deadline});
  }
  replacement.commit(options.sync ? Replacement::Sync::yes : Replacement::Sync::no);
}

}  // namespace
}  // namespace detail

void save_file(std::span<const TensorView> tensors, const std::filesystem::path& path,
               const SaveOptions& options) {
  detail::while_trying(detail::text("cannot save {}", detail::quote(path.native())),
                       [&] { detail::save_tensors(tensors, path, options); });
}

}  // namespace vramp
