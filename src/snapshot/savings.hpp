#pragma once

#include <cstdint>
#include <string>

#include "base/fields.hpp"

namespace vramp::detail {

/// What memory is saved for. A saved image keeps the files of the copies, and a standalone one
/// leaves no bytes in the files that they came from.
enum class SavePurpose : std::uint8_t { parking = 0, image = 1, standalone_image = 2 };

/// The parked bytes that take no room.
struct Savings {
  std::uint64_t file_bytes = 0;  ///< They will be read again from the files that they came from.
  std::uint64_t zero_bytes = 0;

  /// Why other bytes that came from a file had to be copied: a sentence without its full stop.
  std::string why_copied{};

  static auto fields(auto& self) {
    return std::tuple(field(1, self.file_bytes), field(2, self.zero_bytes),
                      field(3, self.why_copied));
  }

  void add(const Savings& more) {
    file_bytes += more.file_bytes;
    zero_bytes += more.zero_bytes;
    if (why_copied.empty()) why_copied = more.why_copied;
  }
};

}  // namespace vramp::detail
