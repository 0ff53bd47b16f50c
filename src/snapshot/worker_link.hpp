#pragma once

#include <optional>
#include <span>

#include "base/socket.hpp"
#include "snapshot/shared_source.hpp"
#include "snapshot/worker_protocol.hpp"
#include "vramp/deadline.hpp"

namespace vramp::detail {

/// A client's connection to the worker of one GPU. No call waits for long, or throws for the
/// worker's sake: after any trouble there is simply no connection until the next offer. It calls no
/// driver. One thread at a time.
class WorkerLink {
 public:
  /// A worker that owes a reply for this long may be stopped.
  static constexpr std::chrono::seconds kPatience{3};

  /// Starts that GPU's worker if none runs. Only this call throws Error, if it cannot be started.
  void connect(const std::string& uuid);

  /// Connects, and has the worker pin these in place of the last ones.
  void offer(const std::string& uuid, std::span<const SharedSource* const> sources);

  /// The worker then lets go of all that was offered or is on its way.
  void disconnect() noexcept;

  [[nodiscard]] bool is_connected() const noexcept { return static_cast<bool>(socket_); }
  [[nodiscard]] bool has_offered_a_copy() const;

  /// The sources that the worker has pinned by now, each with its number for a WorkerCopy.
  std::vector<std::pair<FileStamp, std::uint32_t>> list_pinned();

  void send(const WorkerRequest& request, std::span<const Descriptor> descriptors = {});

  /// Waits for at most `time`. It kills a worker that has been silent since `owed_since` for
  /// kPatience, since that could hold GPU memory which the client needs.
  std::optional<Packet> receive(std::chrono::milliseconds time,
                                Deadline::Clock::time_point owed_since);

 private:
  Descriptor socket_;
  std::vector<OfferedSource> offered_;
};

}  // namespace vramp::detail
