#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "vramp/sharing.hpp"

namespace vramp::detail {

enum class Kind : std::uint8_t { bundle, buffer, event, channel, barrier };
std::string_view to_string(Kind kind) noexcept;

/// Lifetime, and one more.
enum class Tenure : std::uint8_t { last_user, until_dropped, creator };

/// What never changes about a named thing. The keeper reads only the first two.
struct Traits {
  Kind kind = Kind::bundle;
  Tenure tenure = Tenure::until_dropped;
  ArrayType type{};         ///< Of a buffer or a slot.
  std::uint64_t count = 0;  ///< Of slots or parties.
  ChannelMode mode = ChannelMode::queue;
  std::uint8_t stream_ordered = 0;
  std::uint8_t read_only = 0;
  std::uint8_t is_board = 0;  ///< As CarmaIPCS has it.

  /// For what a legacy handle shares. Its creator cannot open that, and uses the address.
  struct Legacy {
    std::string handle{};
    std::uint64_t offset = 0;
    std::uint64_t creator = 0;
    std::uint64_t address = 0;
  } legacy{};

  static auto fields(auto& self) {
    return std::tie(self.kind, self.tenure, self.type.dtype, self.type.shape, self.count, self.mode,
                    self.stream_ordered, self.read_only, self.is_board, self.legacy.handle,
                    self.legacy.offset, self.legacy.creator, self.legacy.address);
  }
};

/// All that two users have to agree on: "queue of 4 x F32 [3]". Empty for an event.
std::string summary_of(const Traits& traits);

/// Throws Error (invalid_argument) if there can be no such array.
std::size_t bytes_of_array(const ArrayType& type);

}  // namespace vramp::detail
