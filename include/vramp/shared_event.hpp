#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "vramp/sharing.hpp"
#include "vramp/stream.hpp"

namespace vramp {

namespace detail {
class EventState;
}

/// Orders one process's stream after another's, on any devices. Records are numbered from 1.
///
/// If a process dies before its stream reaches a record, the streams that wait for it go on, and
/// each handle's next wait(), synchronize() or done() throws Error (peer_died). So does a wait for
/// a number when the process that would have recorded it dies. The event stays usable.
///
/// A handle, and thread-safe. The last copy's destruction waits for the devices that it was used
/// on.
class SharedEvent {
 public:
  static SharedEvent create(std::string_view name, const CreateOptions& options = {});
  static SharedEvent open(std::string_view name, const OpenOptions& options = {});

  /// Marks the end of the work that `stream` has now; with no stream, this moment. Returns the
  /// record's number.
  std::uint64_t record(StreamView stream = {});

  /// Holds the later work of `stream` until all records so far are reached. The caller itself waits
  /// only until there are `number` of them, so no stream ever waits for what is not yet queued.
  void wait(StreamView stream, std::uint64_t number = 0, const Deadline& deadline = {});

  /// Likewise holds the caller.
  void synchronize(std::uint64_t number = 0, const Deadline& deadline = {});

  /// How many records there have been, reached or not.
  [[nodiscard]] std::uint64_t count() const;

  /// Whether all of them are reached.
  [[nodiscard]] bool done() const;

 private:
  explicit SharedEvent(std::shared_ptr<detail::EventState> state) noexcept;

  std::shared_ptr<detail::EventState> state_;
};

}  // namespace vramp
