#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <string>
#include <tuple>
#include <vector>

#include "base/wire.hpp"

// What a command and the agent inside a process say to each other: one packet each way for each
// step, on an abstract socket. The agent holds a memory file with the socket's name, so that it is
// found through /proc whatever VRAMP_DIR is. Every version of both packets begins with its number.

namespace vramp::detail {

inline constexpr std::uint32_t kAgentProtocol = 1;
inline constexpr std::string_view kAgentLabel = "vramp-agent-";  ///< A random number follows.

inline std::filesystem::path agent_address(const std::string& label) { return '\0' + label; }

/// How far a suspension has come.
enum class Stage : std::uint8_t {
  running,
  held,    ///< No work is queued, and none can be.
  saved,   ///< The host has a copy of its regions.
  parked,  ///< They are off the GPU.
  checkpointed,
};

/// Each is all or nothing. All but the first two need a claim, which lasts as long as the
/// connection. A process that is held or saved when that ends runs again.
enum class Step : std::uint8_t {
  status,
  claim,
  hold,        ///< Running to held.
  save,        ///< Held to saved.
  evacuate,    ///< Saved to parked.
  checkpoint,  ///< Parked to checkpointed.
  restore,     ///< Checkpointed to parked.
  wake,        ///< Parked to saved.
  release,     ///< Held or saved to running.
  detain,      ///< A process that is asleep no longer wakes by itself.
};

struct AgentRequest {
  Step step = Step::status;
  std::int64_t timeout_ms = 0;
  std::string folder{};
  std::uint8_t keep_copy = 0;

  static auto fields(auto& self) {
    return std::tie(self.step, self.timeout_ms, self.folder, self.keep_copy);
  }
};

struct BytesOnGpu {
  std::string uuid;
  std::uint64_t bytes = 0;

  static auto fields(auto& self) { return std::tie(self.uuid, self.bytes); }
};

struct AgentStatus {
  Stage stage = Stage::running;     ///< Parked at most; the driver knows the rest.
  std::uint8_t gated = 0;           ///< Whether the program's own calls pass the gate.
  std::uint8_t is_asleep = 0;       ///< Suspended by the keeper, until its next call.
  std::vector<BytesOnGpu> regions;  ///< The private ones, on the GPU or not.
  std::uint64_t copied_bytes = 0;   ///< By the last save or wake.
  std::uint64_t stored_bytes = 0;
  std::string folder;  ///< Where those are; empty for host memory.
  std::vector<std::string> unmanaged;
  std::string obstacle;  ///< Empty if there is none.

  static auto fields(auto& self) {
    return std::tie(self.stage, self.gated, self.is_asleep, self.regions, self.copied_bytes,
                    self.stored_bytes, self.folder, self.unmanaged, self.obstacle);
  }
};

/// An exception on its way to another process.
struct SentError {
  std::int32_t code = 0;  ///< An Errc, minus an errno, or 0 for none.
  std::string subject;
  std::string message;
  std::uint64_t needed = 0;
  std::uint64_t available = 0;

  static auto fields(auto& self) {
    return std::tie(self.code, self.subject, self.message, self.needed, self.available);
  }

  static SentError of(const std::exception_ptr& failure);
  void rethrow() const;
};

template <class Body>
std::string versioned(const Body& body, const SentError& error = {}) {
  WireWriter writer;
  writer.put(kAgentProtocol);
  writer.put(error);
  writer.put(body);
  return writer.bytes();
}

/// False for another version, or anything else that is wrong.
template <class Body>
bool read_versioned(std::string_view bytes, Body& body, SentError& error) {
  WireReader reader(bytes);
  std::uint32_t version = 0;
  reader.get(version);
  reader.get(error);
  reader.get(body);
  return version == kAgentProtocol && reader.finished();
}

}  // namespace vramp::detail
