#include "protocol/protocol.hpp"

#include "base/record.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

template <std::size_t Position = 0>
std::optional<Message> message_in(const Envelope& envelope) {
  using Candidate = std::variant_alternative_t<Position, Message>;
  if constexpr (!std::is_same_v<Candidate, UnknownMessage>) {
    if (envelope.kind != Position + 1) return message_in<Position + 1>(envelope);
  }
  return envelope.as<Candidate>();
}

}  // namespace

std::string encode_message(const Message& message) {
  const std::string fields =
      std::visit([](const auto& one) { return encode_fields(one); }, message);
  return Envelope{static_cast<std::uint32_t>(message.index() + 1), fields}.encode();
}

Message decode_message(std::string_view packet) {
  if (const auto envelope = Envelope::decode(packet)) {
    if (auto message = message_in(*envelope)) return std::move(*message);
  }
  if (packet.starts_with(std::string_view("vrmp\1\0\0\0", kEnvelopePrefix.size()))) {
    throw Error(Errc::keeper_failure, "keeper", "the other end belongs to an older vramp",
                "Restart the programs that use the older vramp, and run `vramp keeper --stop`. Or "
                "set another VRAMP_DIR.");
  }
  throw Error(Errc::keeper_failure, "keeper", "a message on the keeper's socket is malformed");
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
