#include "model/manifest.hpp"

#include <fcntl.h>

#include <algorithm>

#include "base/record.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "format/safetensors.hpp"

namespace vramp::detail {
namespace {

struct ManifestRecord {
  static constexpr RecordKind kKind = RecordKind::manifest;

  Manifest tensors;

  static auto fields(auto& self) { return std::tuple(field(1, self.tensors)); }
};

}  // namespace

Descriptor write_manifest(const Manifest& manifest) {
  const std::string bytes = encode_record(ManifestRecord{manifest});
  const std::string label = "vramp-manifest";
  Descriptor file = create_memory_file(label.c_str(), bytes.size());
  write_all(file.get(), bytes_of(bytes), label);
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE) != 0) throw system_error(errno, "seal", label);
  return file;
}

Manifest read_manifest(const Descriptor& file, std::size_t region_bytes,
                       const std::string& bundle) {
  std::string bytes(file_size(file.get(), bundle), '\0');
  bytes.resize(read_at(file.get(), std::as_writable_bytes(std::span(bytes)), 0, bundle));
  auto record = decode_record<ManifestRecord>(bytes);
  const auto is_sound = [&](const Placement& tensor) {
    return tensor_bytes(tensor.dtype, tensor.shape) == tensor.bytes &&
           tensor.offset <= region_bytes && tensor.bytes <= region_bytes - tensor.offset;
  };
  if (record && std::ranges::all_of(record->tensors, is_sound)) return std::move(record->tensors);
  throw Error(Errc::keeper_failure, bundle,
              text("the list of tensors of bundle {} is damaged", quote(bundle)),
              "Drop it, and load the model again.");
}

}  // namespace vramp::detail
