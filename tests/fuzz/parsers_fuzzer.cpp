#include <cstdlib>

#include "base/record.hpp"
#include "format/invariants.hpp"
#include "protocol/protocol.hpp"

namespace {

/// A message that the keeper takes can be shown, and sent on with nothing changed.
bool decodes_soundly(const std::string& packet) {
  using namespace vramp::detail;
  try {
    const Message message = decode_message(packet);
    if (const auto* offer = std::get_if<Offer>(&message)) summary_of(offer->bundle.storage.traits);
    const std::string again = encode_message(message);
    return encode_message(decode_message(again)) == again;
  } catch (const vramp::Error& error) {
    return error.code() == vramp::Errc::keeper_failure;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace vramp::test;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (!parses_soundly(input) || !parses_index_soundly(input)) std::abort();

  static const std::string preamble = std::string(vramp::detail::kEnvelopePrefix);
  if (!decodes_soundly(std::string(input)) || !decodes_soundly(preamble + std::string(input)))
    std::abort();

  // Mutation seldom keeps a length right, so the input also serves as a header under a correct one,
  // with as much data as its first byte says.
  if (input.empty()) return 0;
  std::string file;
  for (unsigned i = 0; i < 8; ++i) file += static_cast<char>((size - 1) >> (8 * i));
  if (!parses_soundly(file.append(input.substr(1)).append(data[0] % 16U, 'x'))) std::abort();
  return 0;
}
