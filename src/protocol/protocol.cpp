#include "protocol/protocol.hpp"

#include "base/text.hpp"
#include "base/wire.hpp"

namespace vramp::detail {
namespace {

constexpr std::uint32_t kPacketMagic = 0x706d7276;  // "vrmp"

template <std::size_t Kind = 0>
bool decode_fields(std::size_t kind, WireReader& reader, Message& message) {
  if constexpr (Kind == std::variant_size_v<Message>) {
    return false;
  } else {
    if (kind != Kind) return decode_fields<Kind + 1>(kind, reader, message);
    reader.get(message.emplace<Kind>());
    return reader.finished();
  }
}

}  // namespace

std::string encode_message(const Message& message) {
  WireWriter writer;
  writer.put(kPacketMagic);
  writer.put(kProtocolVersion);
  writer.put(static_cast<std::uint8_t>(message.index()));
  std::visit([&](const auto& fields) { writer.put(fields); }, message);
  return writer.bytes();
}

Message decode_message(std::string_view packet) {
  WireReader reader(packet);
  std::uint32_t magic = 0;
  std::uint32_t version = 0;
  reader.get(magic);
  reader.get(version);
  if (reader.ok() && magic == kPacketMagic && version != kProtocolVersion) {
    throw Error(Errc::keeper_failure, "keeper",
                text("the other end speaks version {} of the keeper's protocol, and this vramp {}",
                     version, kProtocolVersion),
                "Restart the programs that use the older vramp, and run `vramp keeper --stop`. Or "
                "set another VRAMP_DIR.");
  }
  std::uint8_t kind = 0;
  reader.get(kind);
  Message message;
  if (magic != kPacketMagic || !decode_fields(kind, reader, message)) {
    throw Error(Errc::keeper_failure, "keeper", "a message on the keeper's socket is malformed");
  }
  return message;
}

void require_valid_name(std::string_view name) {
  if (!name.empty() && name.size() <= kNameLimit && is_utf8(name) &&
      name.find('\0') == std::string_view::npos) {
    return;
  }
  throw Error(Errc::invalid_argument, std::string(name), text("{} cannot be a name", quote(name)),
              text("A name is 1 to {} bytes of UTF-8, without NUL.", kNameLimit));
}

Failure no_such_bundle(const std::string& name) {
  return {Errc::not_found, name, text("there is no bundle named {}", quote(name)),
          "`vramp ls` lists the bundles, and `vramp load` makes one."};
}

Failure keeper_has_no_descriptors() {
  return {Errc::keeper_failure, "keeper", "the keeper has reached its limit on open files",
          "Drop some bundles, or start the keeper under a higher `ulimit -Hn`."};
}

Error to_error(const Failure& failure) {
  return {failure.code, failure.subject, failure.cause, failure.advice};
}

}  // namespace vramp::detail
