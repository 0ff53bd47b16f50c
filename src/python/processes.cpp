#include "python/processes.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "python/gil.hpp"
#include "vramp/native.hpp"
#include "vramp/suspension.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

using std::chrono::milliseconds;

nb::tuple to_tuple(const SuspensionReport& report) {
  return nb::make_tuple(report.pids, static_cast<std::uint32_t>(report.state), report.changed,
                        report.bytes, report.copied_bytes, report.driver_bytes, report.notes);
}

/// A thread of this process may hold the GIL at the gate, so there nothing asks Python for signals.
template <class Step>
auto on_process(pid_t pid, Step step) {
  return without_gil(
      [&](const Deadline& deadline) { return step(pid == getpid() ? Deadline() : deadline); });
}

void restore_process(const Process& process,
                     const std::vector<std::pair<std::string, std::string>>& pairs) {
  std::vector<GpuMove> moves;
  moves.reserve(pairs.size());
  for (const auto& [from, to] : pairs) moves.push_back({from, to});
  process.restore(moves);
}

}  // namespace

void bind_processes(nb::module_& module) {
  const nb::call_guard<GilReleased> released;
  nb::class_<Process>(module, "Process")
      .def(nb::init<pid_t>())
      .def(
          "state", [](const Process& self) { return static_cast<std::uint32_t>(self.state()); },
          released)
      .def("restore_thread_id", &Process::restore_thread_id, released)
      .def(
          "lock",
          [](const Process& self, std::optional<std::int64_t> timeout) {
            self.lock(timeout ? std::optional(milliseconds(*timeout)) : std::nullopt);
          },
          nb::arg("timeout_ms").none(), released)
      .def("checkpoint", &Process::checkpoint, released)
      .def("restore", restore_process, released)
      .def("unlock", &Process::unlock, released);

  module.def("ptx_version", ptx_version);
  module.def("min_cuda_version", min_cuda_version);
  module.def("find_process", find_process, released);
  module.def("process_state", [](pid_t pid) {
    return static_cast<std::uint32_t>(
        on_process(pid, [&](const Deadline& deadline) { return process_state(pid, deadline); }));
  });
  module.def("suspend", [](pid_t pid, std::int64_t timeout, const nb::bytes& encoded_folder,
                           bool keep_context, bool keep_copy) {
    const std::string folder(encoded_folder.c_str(), encoded_folder.size());
    return to_tuple(on_process(pid, [&](const Deadline& deadline) {
      return suspend(pid, {milliseconds(timeout), folder, keep_context, keep_copy, deadline});
    }));
  });
  module.def("resume", [](pid_t pid, std::int64_t wait) {
    return to_tuple(on_process(pid, [&](const Deadline& deadline) {
      return resume(pid, {milliseconds(wait), deadline});
    }));
  });
}

}  // namespace vramp::python
