#pragma once

#include <set>

#include "base/text.hpp"
#include "format/index.hpp"
#include "format/safetensors.hpp"
#include "vramp/error.hpp"

// What must hold for any input at all. The property tests and the fuzzer share it.

namespace vramp::test {

inline detail::Header parse_whole_file(std::string_view file) {
  const auto length = detail::header_length(file.substr(0, detail::kSniffBytes), file.size(), "f");
  return detail::parse_header(file.substr(8, length), file.size() - 8 - length, "f");
}

inline bool is_sound_refusal(const Error& error) {
  const std::string_view message = error.what();
  return error.code() == Errc::invalid_file && error.subject() == "f" && detail::is_utf8(message) &&
         message.find('\x1b') == std::string_view::npos && message.size() < 20'000;
}

/// Either a clear refusal, or unique tensors that tile the data and survive being written again.
inline bool parses_soundly(std::string_view file) {
  detail::Header header;
  try {
    header = parse_whole_file(file);
  } catch (const Error& error) {
    return is_sound_refusal(error);
  }
  std::set<std::string> names;
  std::uint64_t end = 0;
  for (const detail::HeaderEntry& tensor : header.tensors) {
    if (tensor.begin != end || !names.insert(tensor.name).second ||
        detail::tensor_bytes(tensor.dtype, tensor.shape) != tensor.end - tensor.begin) {
      return false;
    }
    end = tensor.end;
  }
  return end + 8 + detail::header_length(file, file.size(), "f") == file.size() &&
         parse_whole_file(detail::encode_header(header) + std::string(end, '\0')) == header;
}

/// Either a clear refusal, or shards that are all inside the folder.
inline bool parses_index_soundly(std::string_view file) {
  try {
    detail::parse_components(file, "f");
    for (const auto& [name, shard] : detail::parse_index(file, "f")) {
      if (shard.starts_with('/') || (shard + '/').starts_with("../")) return false;
    }
    return true;
  } catch (const Error& error) {
    return is_sound_refusal(error);
  }
}

}  // namespace vramp::test
