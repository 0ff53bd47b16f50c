#pragma once

#include <optional>
#include <variant>

#include "device/cuda/driver.hpp"
#include "device/event_table.hpp"
#include "vramp/device.hpp"

// The driver may be unable to restore a process that shares an interprocess event. So vramp gives
// the program an ordinary event in its place, and keeps that event's state in an EventTable. The
// driver then sees only pinned host memory, and a suspension has nothing to detach. Thread-safe.

namespace vramp::detail {

struct ProgramEvent {
  std::uint64_t exporter = 0;  ///< The number of the process that made it.
  EventTable::Name name{};
  const EventTable* table = nullptr;
  CUcontext context = nullptr;  ///< That of the ordinary event.

  [[nodiscard]] EventTable::Point last_record() const noexcept { return table->last_record(name); }

  /// These two take the current context's GPU and one of its streams. Call them under a pass of the
  /// gate.
  [[nodiscard]] CUresult record_on(Device& gpu, CUstream stream) const;
  [[nodiscard]] CUresult wait_on(Device& gpu, CUstream stream) const;
};

/// Only a process under `vramp run` can open the handle of such an event. So a program gets them
/// only once it has shown that its peers are, by using one of vramp's handles for memory.
void allow_program_events() noexcept;
bool are_program_events_allowed() noexcept;

/// These two give an event for add_program_event(), or the error that the program's call returns.
std::variant<ProgramEvent, CUresult> make_program_event();
std::variant<ProgramEvent, CUresult> open_program_event(const CUipcEventHandle& handle);

CUipcEventHandle handle_for(const ProgramEvent& event);
bool is_vramps_handle(const CUipcEventHandle& handle);

void add_program_event(CUevent ordinary, const ProgramEvent& event);

/// These two take no lock in a program that has never had one.
std::optional<ProgramEvent> find_program_event(CUevent ordinary);
void remove_program_event(CUevent ordinary);

/// Call it before that context ends.
void remove_program_events_in(CUcontext context);

/// For another process. It is empty if this one has made no such event.
Descriptor file_of_own_events();

}  // namespace vramp::detail
