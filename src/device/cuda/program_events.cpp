#include "device/cuda/program_events.hpp"

#include <array>
#include <bit>
#include <deque>
#include <map>

#include "base/mutex.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/share_exchange.hpp"

namespace vramp::detail {
namespace {

constexpr auto kEventHandleMagic = std::to_array("vramp-event-1\0\0");

/// The 64 bytes of a CUipcEventHandle. Another layout or protocol needs another magic.
struct EventHandle {
  std::array<char, 16> magic = kEventHandleMagic;
  std::uint64_t exporter = 0;
  EventTable::Name name{};
  std::array<std::uint64_t, 4> unused{};
};

/// They are kept for the life of the process, since a stream may still wait for a counter after its
/// event has been destroyed.
struct EventTables {
  Mutex mutex;
  std::deque<EventTable> all GUARDED_BY(mutex);
  std::map<std::uint64_t, const EventTable*> newest_by_exporter GUARDED_BY(mutex);
  std::map<const EventTable*, Context*> pinned_by GUARDED_BY(mutex);
  Descriptor own_file GUARDED_BY(mutex);
};

struct ProgramEvents {
  std::atomic<bool> are_allowed{false};
  std::atomic<bool> has_had_one{false};
  Mutex mutex;
  std::map<CUevent, ProgramEvent> by_ordinary GUARDED_BY(mutex);
};

const EventTable& own_event_table() {
  auto& tables = process_local<EventTables>();
  const MutexLock lock(tables.mutex);
  if (!tables.own_file) tables.own_file = EventTable::create_file();
  const EventTable*& own = tables.newest_by_exporter[own_share_number()];
  if (own == nullptr) own = &tables.all.emplace_back(tables.own_file);
  return *own;
}

/// `file` is empty if the exporter has ended. The result is then null, unless it was mapped before.
const EventTable* event_table_of(std::uint64_t exporter, const Descriptor& file) {
  auto& tables = process_local<EventTables>();
  const MutexLock lock(tables.mutex);
  const EventTable*& newest = tables.newest_by_exporter[exporter];
  if (file && (newest == nullptr || !newest->is_view_of(file)))
    newest = &tables.all.emplace_back(file);
  return newest;
}

/// One context pins the counters for all of the process's GPUs.
Context& pin_counters(const EventTable& table, Device& gpu) {
  auto& tables = process_local<EventTables>();
  const MutexLock lock(tables.mutex);
  if (!tables.pinned_by.contains(&table)) {
    context_of(gpu.backend()).pin(table.counters());
    tables.pinned_by[&table] = &context_of(gpu.backend());
  }
  return *tables.pinned_by.at(&table);
}

/// Otherwise their next use would start that context again, whichever GPU it is on.
void unpin_counters_in(CUcontext context) {
  auto& tables = process_local<EventTables>();
  const MutexLock lock(tables.mutex);
  std::erase_if(tables.pinned_by, [&](const auto& entry) {
    if (entry.second->if_active() != context) return false;
    entry.second->unpin(entry.first->counters());
    return true;
  });
}

/// Queues a write of the point's value, or a wait for it.
CUresult queue_for_point(decltype(&cuStreamWriteValue64) Driver::* function, unsigned flags,
                         Context& pinned_by, CUstream stream, EventTable::Point point) {
  CUdeviceptr address = 0;
  const CUresult found = pinned_by.attempt(&Driver::cuMemHostGetDevicePointer, &address,
                                           static_cast<void*>(point.counter), 0U);
  if (found != CUDA_SUCCESS) return found;
  return (pinned_by.driver().*function)(stream, address, point.value, flags);
}

void free_slot_of(const ProgramEvent& event) {
  if (event.exporter == own_share_number()) event.table->remove_event(event.name);
}

}  // namespace

CUresult ProgramEvent::record_on(Device& gpu, CUstream stream) const {
  Context& pinned_by = pin_counters(*table, gpu);
  const EventTable::Point point = table->take_counter();
  const CUresult result = queue_for_point(&Driver::cuStreamWriteValue64,
                                          CU_STREAM_WRITE_VALUE_DEFAULT, pinned_by, stream, point);
  if (result == CUDA_SUCCESS) {
    table->set_last_record(name, point);
  } else {
    *point.counter = point.value;  // That gives it back.
  }
  return result;
}

CUresult ProgramEvent::wait_on(Device& gpu, CUstream stream) const {
  return queue_for_point(&Driver::cuStreamWaitValue64, CU_STREAM_WAIT_VALUE_GEQ,
                         pin_counters(*table, gpu), stream, last_record());
}

void allow_program_events() noexcept { process_local<ProgramEvents>().are_allowed = true; }
bool are_program_events_allowed() noexcept { return process_local<ProgramEvents>().are_allowed; }

std::variant<ProgramEvent, CUresult> make_program_event() {
  const EventTable& table = own_event_table();
  const auto name = table.add_event();
  if (!name) return CUDA_ERROR_OUT_OF_MEMORY;
  return ProgramEvent{own_share_number(), *name, &table};
}

// The exporter is asked each time, since either end may have been restored with a copy of its
// table.
std::variant<ProgramEvent, CUresult> open_program_event(const CUipcEventHandle& handle) {
  const auto shared = std::bit_cast<EventHandle>(handle);
  if (shared.exporter == own_share_number()) return CUDA_ERROR_INVALID_CONTEXT;
  const Descriptor file = ShareSource(shared.exporter).fetch_events();
  const ProgramEvent event{shared.exporter, shared.name, event_table_of(shared.exporter, file)};
  // A record that the exporter did not live to finish would hold a stream for ever.
  if (event.table == nullptr || (!file && !event.last_record().has_passed()))
    return CUDA_ERROR_INVALID_HANDLE;
  return event;
}

CUipcEventHandle handle_for(const ProgramEvent& event) {
  serve_shares();
  return std::bit_cast<CUipcEventHandle>(
      EventHandle{.exporter = event.exporter, .name = event.name});
}

bool is_vramps_handle(const CUipcEventHandle& handle) {
  return std::bit_cast<EventHandle>(handle).magic == kEventHandleMagic;
}

void add_program_event(CUevent ordinary, const ProgramEvent& event) {
  auto& events = process_local<ProgramEvents>();
  const MutexLock lock(events.mutex);
  events.by_ordinary.insert_or_assign(ordinary, event);
  events.has_had_one = true;
}

std::optional<ProgramEvent> find_program_event(CUevent ordinary) {
  auto& events = process_local<ProgramEvents>();
  if (!events.has_had_one) return std::nullopt;
  const MutexLock lock(events.mutex);
  const auto found = events.by_ordinary.find(ordinary);
  return found != events.by_ordinary.end() ? std::optional(found->second) : std::nullopt;
}

void remove_program_event(CUevent ordinary) {
  auto& events = process_local<ProgramEvents>();
  if (!events.has_had_one) return;
  const MutexLock lock(events.mutex);
  if (const auto removed = events.by_ordinary.extract(ordinary)) free_slot_of(removed.mapped());
}

void remove_program_events_in(CUcontext context) {
  unpin_counters_in(context);
  auto& events = process_local<ProgramEvents>();
  const MutexLock lock(events.mutex);
  std::erase_if(events.by_ordinary, [&](const auto& entry) {
    if (entry.second.context == context) free_slot_of(entry.second);
    return entry.second.context == context;
  });
}

Descriptor file_of_own_events() {
  auto& tables = process_local<EventTables>();
  const MutexLock lock(tables.mutex);
  return tables.own_file ? duplicate(tables.own_file.get(), "the table of shared events")
                         : Descriptor();
}

}  // namespace vramp::detail
