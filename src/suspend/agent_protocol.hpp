#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <string>
#include <vector>

#include "device/room_requests.hpp"
#include "protocol/stages.hpp"
#include "snapshot/savings.hpp"
#include "suspend/footprint.hpp"

// What a command and the agent inside a process say to each other: one packet each way for each
// step, on an abstract socket. The agent holds a memory file with the socket's name, so that it is
// found through /proc whatever VRAMP_DIR is.
// A step needs a claim, which lasts as long as the connection. A process that is not parked when
// that ends runs again.

namespace vramp::detail {

inline constexpr std::string_view kAgentLabel = "vramp-agent-";  ///< A random number follows.

inline std::filesystem::path agent_address(const std::string& label) { return '\0' + label; }

/// Step::detach puts symbolic links with these names into the image's folder: to the files that the
/// process's memory was loaded from, and to those of its bundles.
inline constexpr std::string_view kModelLinkPrefix = "model-";
inline constexpr std::string_view kBundleLinkPrefix = "bundle-";

/// It also writes a file with this name for each WakePlan.
inline constexpr std::string_view kWakePlanPrefix = "wake-plan-";

/// From the UUID of each GPU that a process had to that of the one in its place.
using GpuMoves = std::map<std::string, std::string>;

inline std::string after_moves(const std::string& uuid, const GpuMoves& moves) {
  return moves.contains(uuid) ? moves.at(uuid) : uuid;
}

struct AgentRequest {
  static constexpr RecordKind kKind = RecordKind::agent_request;

  Step step = Step::status;
  std::int64_t timeout_ms = 0;  ///< For draining, and for the driver's lock before a checkpoint.
  std::string folder{};         ///< For saving; empty for host memory.
  bool keep_copy = false;
  Footprint footprint{};  ///< For a checkpoint, so that the process can restore itself.
  SavePurpose purpose = SavePurpose::parking;
  std::string name{};  ///< This and the moves are for Step::adopt.
  GpuMoves moves{};
  bool keeps_context = false;  ///< For closing and draining: no checkpoint is to follow.
  std::uint64_t meeting = 0;   ///< For closing; 0 for none. See agent/meeting.hpp.
  std::string uuid{};          ///< The GPU, for Step::take_filled.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.step), field(2, self.timeout_ms), field(3, self.folder),
                      field(4, self.keep_copy), field(5, self.footprint), field(6, self.purpose),
                      field(7, self.name), field(8, self.moves), field(9, self.keeps_context),
                      field(10, self.meeting), field(11, self.uuid));
  }
};

struct BytesOnGpu {
  std::string uuid;
  std::uint64_t bytes = 0;

  static auto fields(auto& self) { return std::tuple(field(1, self.uuid), field(2, self.bytes)); }
};

/// Something that the process uses, and that would not survive a suspension.
struct ReportedObstacle {
  std::string what;  ///< Empty if there is none.
  std::string remedy{};
  bool allows_keep_context = false;
};

struct AgentStatus {
  MemberState state;
  bool gated = false;               ///< Whether the program's own calls pass the gate.
  std::vector<BytesOnGpu> regions;  ///< The private ones, on the GPU or not.
  std::uint64_t copied_bytes = 0;   ///< By the last save or wake.
  std::uint64_t host_bytes = 0;     ///< The room that its copy takes in memory,
  std::uint64_t disk_bytes = 0;     ///< and in `folder`.
  std::string folder;
  std::vector<std::string> unmanaged;
  ReportedObstacle obstacle;
  Savings savings;
  std::vector<BytesOnGpu> left;      ///< What a partly parked process still has of `regions`.
  std::vector<BytesOnGpu> detached;  ///< The shares that it owns, while they are off the GPU.
  bool rotates_alone = false;        ///< It is under --each.
  GpuBytes prefilled;  ///< The part of `regions` that the worker has made for its next wake.

  static auto fields(auto& self) {
    return std::tuple(
        field(1, self.state.stage), field(2, self.state.wake), field(3, self.gated),
        field(4, self.regions), field(5, self.copied_bytes), field(6, self.host_bytes),
        field(7, self.disk_bytes), field(8, self.folder), field(9, self.unmanaged),
        field(10, self.obstacle.what), field(11, self.savings), field(12, self.left),
        field(13, self.obstacle.remedy), field(14, self.obstacle.allows_keep_context),
        field(15, self.detached), field(16, self.rotates_alone), field(17, self.prefilled));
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
    return std::tuple(field(1, self.code), field(2, self.subject), field(3, self.message),
                      field(4, self.needed), field(5, self.available));
  }

  static SentError of(const std::exception_ptr& failure);
  void rethrow() const;
};

struct AgentReply {
  static constexpr RecordKind kKind = RecordKind::agent_reply;

  AgentStatus status;
  SentError error;

  static auto fields(auto& self) { return std::tuple(field(1, self.status), field(2, self.error)); }
};

}  // namespace vramp::detail
