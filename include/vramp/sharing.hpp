#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "vramp/deadline.hpp"
#include "vramp/dtype.hpp"

// What shared buffers, events, channels and barriers have in common. They are found by name through
// the keeper, among the bundles' names; drop() takes a name away. Making or opening one throws
// Error (already_exists, not_found, or wrong_type if the name holds something else than was asked
// for).

namespace vramp {

/// Of a dense, row-major array.
struct ArrayType {
  DType dtype = DType::u8;
  std::vector<std::int64_t> shape{};

  bool operator==(const ArrayType&) const = default;
};

/// "F32 [480, 640]".
std::string to_string(const ArrayType& type);

/// How long the name lasts. Whoever has the object open can always go on using it.
enum class Lifetime : std::uint8_t { last_user, until_dropped };

enum class WaitMode {
  sleep,  ///< After spinning for some microseconds.
  spin,   ///< It takes a whole CPU.
};

enum class ChannelMode : std::uint8_t {
  /// Every reader gets every message, in order; the writer waits for the slowest. A new reader
  /// starts at the oldest message that is still there, so none is lost while there is no reader.
  queue,

  /// A reader gets the newest, one at a time. With two slots more than readers the writer never
  /// waits.
  latest,
};

struct CreateOptions {
  Lifetime lifetime = Lifetime::last_user;

  /// Open what has the name already, if it is as asked for. A restarted process wants this.
  bool exist_ok = false;
  Deadline deadline{};
};

struct OpenOptions {
  /// Wait until the name exists.
  bool wait = false;

  /// What a buffer, or a channel's slot, is expected to be.
  std::optional<ArrayType> type{};
  Deadline deadline{};
};

}  // namespace vramp
