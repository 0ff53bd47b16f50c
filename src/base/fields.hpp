#pragma once

#include <cstdint>
#include <tuple>

// A record is a struct that vramp's processes send to each other, or keep in a file. It lists its
// fields, each under a number:
//
//   static auto fields(auto& self) { return std::tuple(field(1, self.name), field(2, self.size)); }
//
// A reader skips the numbers that it does not know, and leaves the default in a field that is
// missing. So versions of vramp understand each other, as long as a number never changes its
// meaning, and a new field's default means what its absence did. base/record.hpp has the encoding.

namespace vramp::detail {

template <class T>
struct Field {
  std::uint32_t number;
  T& value;
};

template <class T>
Field<T> field(std::uint32_t number, T& value) {
  return {number, value};
}

/// What an envelope holds. The numbers below 100 are the keeper's messages.
enum class RecordKind : std::uint8_t {
  agent_request = 100,
  agent_reply = 101,
  footprint = 102,
  enrolment = 103,
  run_settings = 104,
  gpu_usage = 105,
  manifest = 106,
  guard_notice = 107,
  worker_request = 108,
  worker_reply = 109,
  image_manifest = 110,
  supervision = 111,
  share_request = 112,
  share_reply = 113,
  wake_plan = 114,
};

}  // namespace vramp::detail
