#pragma once

#include "device/account.hpp"
#include "protocol/connection.hpp"
#include "vramp/device.hpp"

// What any process can ask the keeper about room on the GPUs.

namespace vramp::detail {

/// Room that the keeper has made, and keeps until this connection closes.
class RoomClaim {
 public:
  /// Throws OutOfMemory if the budget or others' claims forbid it. If no keeper runs or is to be
  /// started, or the GPU is merely full, it has nothing.
  RoomClaim(TenantReport claimant, StartKeeper start, const Deadline& deadline);

  /// For a load or a resume. `what` is for the log.
  static RoomClaim for_one_off(std::string what, Want want, const Deadline& deadline);

  /// Nothing on the host.
  static std::optional<RoomClaim> for_memory(std::string what, const Device& device,
                                             std::size_t bytes, const Deadline& deadline);

  /// Tells the keeper that the memory has been allocated.
  void note_taken();

  /// For the worker, which says how much that turned out to be.
  void note_taken(GpuBytes bytes, std::uint64_t pinned_bytes);

  /// Tells the keeper how much of the room the worker has filled, so that it does not count that
  /// twice. The claim keeps all of the room.
  void note_prefilled(GpuBytes bytes, const Deadline& deadline);

  /// Waits for at most `time`, and returns whether the keeper wants the room back or has gone.
  [[nodiscard]] bool await_end(std::chrono::milliseconds time);

  /// Throws OutOfMemory after any refusal.
  void require_granted() const;
  [[nodiscard]] bool is_granted() const noexcept { return report_.grants_seen > 0; }
  [[nodiscard]] const Descriptor& socket() const noexcept { return connection_.socket(); }

 private:
  KeeperConnection connection_;
  TenantReport report_;
  std::optional<Refusal> refusal_;
};

struct RoomSurvey {
  Overview overview;
  std::vector<TenantView> tenants;
};

/// Nothing if no keeper runs.
std::optional<RoomSurvey> survey_room(StartKeeper start, const Deadline& deadline);

/// Nothing if no keeper runs or answers soon.
template <class Answer>
std::optional<Answer> ask_briefly(const Message& question) noexcept;

}  // namespace vramp::detail
