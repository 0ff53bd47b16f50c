// Other processes.

#include "c/boundary.hpp"
#include "vramp/suspension.hpp"

using namespace vramp;
using namespace vramp::c;

namespace {

std::chrono::milliseconds or_for_ever(std::int64_t milliseconds) {
  return milliseconds < 0 ? std::chrono::milliseconds::max()
                          : std::chrono::milliseconds(milliseconds);
}

}  // namespace

vramp_status vramp_process_state_name(vramp_process_state state, char* name, size_t size) {
  return guarded([&] {
    if (name == nullptr || size == 0) refuse_null("name");
    name[to_string(static_cast<ProcessState>(state)).copy(name, size - 1)] = '\0';
  });
}

vramp_status vramp_check_process_state(vramp_process_state state) {
  return guarded([&] { checked_process_state(state); });
}

vramp_status vramp_get_process_state(int pid, vramp_process_state* state) {
  return guarded([&] {
    required(state, "state") =
        static_cast<vramp_process_state>(process_state(pid, deadline_of_this_call()));
  });
}

vramp_status vramp_find_process(const char* name, int* pid) {
  return guarded([&] { required(pid, "pid") = find_process(&required(name, "name")); });
}

vramp_status vramp_suspend(int pid, int64_t timeout_ms, const vramp_suspend_options* options) {
  return guarded([&] {
    const vramp_suspend_options chosen = options != nullptr ? *options : vramp_suspend_options{};
    const SuspensionReport report =
        suspend(pid, {or_for_ever(timeout_ms), or_empty(chosen.to), chosen.keep_context,
                      chosen.keep_copy, deadline_of_this_call()});
    if (chosen.on_note == nullptr) return;
    for (const std::string& note : report.notes) chosen.on_note(note.c_str(), chosen.user);
  });
}

vramp_status vramp_resume(int pid, int64_t wait_ms) {
  return guarded([&] { resume(pid, {or_for_ever(wait_ms), deadline_of_this_call()}); });
}

vramp_status vramp_process_restore_thread_id(int pid, int* thread) {
  return guarded([&] { required(thread, "thread") = Process(pid).restore_thread_id(); });
}

vramp_status vramp_process_lock(int pid, int64_t timeout_ms) {
  return guarded([&] {
    Process(pid).lock(timeout_ms < 0 ? std::nullopt : std::optional(or_for_ever(timeout_ms)));
  });
}

vramp_status vramp_process_checkpoint(int pid) {
  return guarded([&] { Process(pid).checkpoint(); });
}

vramp_status vramp_process_restore(int pid, const vramp_gpu_move* moves, size_t count) {
  return guarded([&] {
    if (moves == nullptr && count > 0) refuse_null("moves");
    std::vector<GpuMove> named;
    for (const auto& [from, to] : std::span(moves, count))
      named.push_back({or_empty(from), or_empty(to)});
    Process(pid).restore(named);
  });
}

vramp_status vramp_process_unlock(int pid) {
  return guarded([&] { Process(pid).unlock(); });
}
