#include "model/manifest.hpp"

#include <fcntl.h>

#include <algorithm>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/wire.hpp"
#include "format/safetensors.hpp"

namespace vramp::detail {

Descriptor write_manifest(const Manifest& manifest) {
  WireWriter writer;
  writer.put(manifest);
  const std::string label = "vramp-manifest";
  Descriptor file = create_memory_file(label.c_str(), writer.bytes().size());
  write_all(file.get(), bytes_of(writer.bytes()), label);
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE) != 0) throw system_error(errno, "seal", label);
  return file;
}

Manifest read_manifest(const Descriptor& file, std::size_t region_bytes,
                       const std::string& bundle) {
  std::string bytes(file_size(file.get(), bundle), '\0');
  bytes.resize(read_at(file.get(), std::as_writable_bytes(std::span(bytes)), 0, bundle));
  WireReader reader(bytes);
  Manifest manifest;
  reader.get(manifest);
  const auto is_sound = [&](const Placement& tensor) {
    return tensor_bytes(tensor.dtype, tensor.shape) == tensor.bytes &&
           tensor.offset <= region_bytes && tensor.bytes <= region_bytes - tensor.offset;
  };
  if (reader.finished() && std::all_of(manifest.begin(), manifest.end(), is_sound)) return manifest;
  throw Error(Errc::keeper_failure, bundle,
              text("the list of tensors of bundle {} is damaged", quote(bundle)),
              "Drop it, and load the model again.");
}

}  // namespace vramp::detail
