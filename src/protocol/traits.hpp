#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/fields.hpp"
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
  bool stream_ordered = false;
  bool read_only = false;
  bool is_board = false;  ///< As CarmaIPCS has it.

  /// For what a legacy handle shares. Its creator cannot open that, and uses the address.
  struct Legacy {
    std::string handle{};
    std::uint64_t offset = 0;
    std::uint64_t creator = 0;
    std::uint64_t address = 0;
  } legacy{};

  static auto fields(auto& self) {
    return std::tuple(field(1, self.kind), field(2, self.tenure), field(3, self.type.dtype),
                      field(4, self.type.shape), field(5, self.count), field(6, self.mode),
                      field(7, self.stream_ordered), field(8, self.read_only),
                      field(9, self.is_board), field(10, self.legacy.handle),
                      field(11, self.legacy.offset), field(12, self.legacy.creator),
                      field(13, self.legacy.address));
  }
};

/// All that two users have to agree on: "queue of 4 x F32 [3]". Empty for an event.
std::string summary_of(const Traits& traits);

/// Throws Error (invalid_argument) if there can be no such array.
std::size_t bytes_of_array(const ArrayType& type);

}  // namespace vramp::detail
