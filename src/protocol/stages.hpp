#pragma once

#include <cstdint>

// The words in which commands, the keeper and agents speak of a suspension. Their numbers travel
// between versions of vramp, and never change.

namespace vramp::detail {

/// How far a process's suspension has come. The gaps leave room for later stages.
enum class Stage : std::uint8_t {
  running = 10,
  closed = 20,         ///< Its gate lets no new call in.
  held = 30,           ///< No call is under way, and no work is queued.
  saved = 40,          ///< The host has a copy of its memory.
  partly_parked = 45,  ///< Any part of its memory is off the GPU, and its next call wakes it.
  parked = 50,         ///< All of that memory is off the GPU.
  checkpointed = 60,   ///< So is its context.
};

/// Whether the process has to be woken before it can run again.
constexpr bool is_away(Stage stage) noexcept { return stage >= Stage::partly_parked; }

/// What brings a process back once it is parked.
enum class WakeRule : std::uint8_t { on_command = 0, on_call = 1 };

struct MemberState {
  Stage stage = Stage::running;
  WakeRule wake = WakeRule::on_command;

  bool operator==(const MemberState&) const = default;
};

/// What a process can be asked to do. suspend/coordinator.cpp has the stages between which each
/// leads. A step that fails leaves the process where it was, or partly parked if some of its memory
/// had left.
enum class Step : std::uint8_t {
  status = 0,  ///< It changes nothing.
  claim = 1,   ///< Gets the right to ask for the others. See AgentClaim.
  close = 2,
  drain = 3,
  save = 4,
  evacuate = 5,
  save_and_evacuate = 6,  ///< Goes piece by piece, and sets the wake rule to on_call.
  checkpoint = 7,
  restore = 8,
  wake = 9,
  release = 10,
  disable_auto_wake = 11,  ///< Sets the wake rule to on_command.
  enable_auto_wake = 12,   ///< Sets it to on_call.
  request_wake = 13,       ///< Has a sleeping process wake itself, as a call would.
  park_part = 14,          ///< As save_and_evacuate, but only as much as is asked for.
  detach = 15,       ///< Readies a checkpointed process for CRIU. The stage stays, as for the next.
  adopt = 16,        ///< Tells a process that CRIU has restored where it is now.
  unshare = 17,      ///< Has a parked process let go of the memory that it shares. The stage stays.
  take_filled = 18,  ///< Hands a restored process the first pieces of its WakePlan, as descriptors.
};

}  // namespace vramp::detail
