#include "model/kept.hpp"

#include <array>

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "format/safetensors.hpp"
#include "io/buffers.hpp"
#include "model/description.hpp"
#include "model/folder.hpp"
#include "model/publishing.hpp"
#include "protocol/remembered.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/stream.hpp"

namespace vramp::detail {
namespace {

std::uint64_t bytes_of_view(const TensorView& tensor) {
  if (const auto bytes = tensor_bytes(tensor.dtype, tensor.shape)) return *bytes;
  throw Error(Errc::invalid_argument, tensor.name,
              text("{} cannot be {} {}", quote(tensor.name), to_string(tensor.dtype),
                   shape_text(tensor.shape)));
}

Manifest copy_views(std::span<const TensorView> tensors, std::byte* base, Device& device,
                    const Deadline& deadline) {
  Manifest manifest;
  Stream stream(device);
  std::uint64_t offset = 0;
  for (const TensorView& tensor : tensors) {
    const std::uint64_t bytes = bytes_of_view(tensor);
    manifest.push_back({tensor.name, tensor.dtype, tensor.shape, bytes, bytes == 0 ? 0 : offset});
    if (bytes == 0) continue;
    const BufferExtent source = BufferExtent::of_allocation(tensor.data);
    if (source.gpu == &device) {
      stream.copy(base + offset, source.slice(0, bytes).data(), bytes);
    } else if (source.gpu == nullptr) {
      PlainBytes host(source.slice(0, bytes));
      Pipeline::of(device).copy(Direction::upload, host,
                                std::array{CopyRange{{base + offset, bytes}}}, {deadline});
    } else {
      throw Error(Errc::invalid_argument, tensor.name,
                  text("{} is on {}", quote(tensor.name), source.gpu->name()));
    }
    offset += round_up(bytes, kTensorAlignment);
  }
  stream.synchronize();
  return manifest;
}

Attachment publish_views(Claim wanted, std::span<const TensorView> tensors, Device& device,
                         const Deadline& deadline) {
  StorageRecord& storage = wanted.bundle.storage;
  std::size_t region_bytes = 0;
  for (const TensorView& tensor : tensors) {
    storage.bytes += bytes_of_view(tensor);
    region_bytes += round_up(bytes_of_view(tensor), kTensorAlignment);
  }
  storage.tensors = tensors.size();
  LoadClaim claim(wanted, deadline);
  publish_region(claim, wanted.bundle.name, region_bytes, device, deadline,
                 [&](std::byte* base) { return copy_views(tensors, base, device, deadline); });
  return std::move(claim).outcome();
}

BundleRecord record_of_derived(const Derivation& derivation, const Device& device) {
  BundleRecord record;
  record.name = default_bundle_name(derivation.source) + "-converted";
  record.source = source_of(derivation.source);
  record.has_default_name = true;
  record.storage.content = derivation.content;
  record.storage.device_uuid = device.uuid();
  record.storage.reading.form = derivation.form;
  return record;
}

}  // namespace

BundleInfo keep(const std::string& name, std::span<const TensorView> tensors, Device& device,
                const Deadline& deadline) {
  return while_trying(text("cannot keep {}", quote(name)), [&] {
    BundleRecord record;
    record.name = name;
    record.storage.content = text("kept-{:016x}", unpredictable_number());
    record.storage.device_uuid = device.uuid();
    BundleInfo kept = describe(publish_views({record}, tensors, device, deadline).bundle);
    RememberedNames(keeper_directory_setting()).forget(name);
    return kept;
  });
}

std::optional<Bundle> attach_if_derived(const Derivation& derivation, Device& device,
                                        const Deadline& deadline) {
  auto found = request_content(record_of_derived(derivation, device), deadline);
  return found ? std::optional(bundle_of(std::move(*found))) : std::nullopt;
}

Bundle keep_derived(const Derivation& derivation, std::span<const TensorView> tensors,
                    Device& device, const Deadline& deadline) {
  return bundle_of(publish_views({record_of_derived(derivation, device), Naming::choose, true},
                                 tensors, device, deadline));
}

}  // namespace vramp::detail
