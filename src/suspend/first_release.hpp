#pragma once

#include "base/record.hpp"
#include "device/gpu_usage.hpp"
#include "suspend/agent_protocol.hpp"
#include "suspend/roster.hpp"
#include "suspend/run_settings.hpp"

// The records of vramp's first release, whose fields had no numbers. They are read so that an
// upgrade strands nothing: its suspended processes can be resumed, and its trees keep their
// options.

namespace vramp::detail::first_release {

// Each returns false if the bytes are not such a record.
bool decode(std::string_view bytes, AgentReply& reply);
bool decode(std::string_view bytes, Footprint& footprint);
bool decode(std::string_view bytes, Enrolment& enrolment);
bool decode(std::string_view bytes, RunSettings& settings);

/// Reads a record of any release.
template <Record T>
std::optional<T> decode_either(std::string_view bytes) {
  if (bytes.starts_with(kEnvelopePrefix)) return decode_record<T>(bytes);
  T record;
  return decode(bytes, record) ? std::optional(std::move(record)) : std::nullopt;
}

/// For an agent of that release. A step that it lacks is one that it refuses.
std::string encode(const AgentRequest& request);

/// A sleeper of that release runs the keeper's program with this argument before it restores
/// itself. After an upgrade in place the program is this version's, and prints encode(usage).
inline constexpr std::string_view kGpuUsageArgument = "--gpu-usage";
std::string encode(std::span<const GpuUsage> usage);

}  // namespace vramp::detail::first_release
