#include "base/record.hpp"

namespace vramp::detail {

std::string Envelope::encode() const {
  std::string bytes(kEnvelopePrefix);
  protozero::pbf_writer(bytes).add_bytes(kind, fields.data(), fields.size());
  return bytes;
}

std::optional<Envelope> Envelope::decode(std::string_view bytes) {
  if (!bytes.starts_with(kEnvelopePrefix)) return std::nullopt;
  bytes.remove_prefix(kEnvelopePrefix.size());
  try {
    protozero::pbf_reader reader(bytes.data(), bytes.size());
    if (!reader.next()) return std::nullopt;
    const Envelope envelope{reader.tag(), record_encoding::get_bytes(reader)};
    return reader.length() == 0 ? std::optional(envelope) : std::nullopt;
  } catch (const protozero::exception&) {
    return std::nullopt;
  }
}

}  // namespace vramp::detail
