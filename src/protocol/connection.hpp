#pragma once

#include <filesystem>
#include <optional>
#include <span>

#include "base/socket.hpp"
#include "protocol/protocol.hpp"

namespace vramp::detail {

/// A wait this long is announced, and a keeper that is silent for this long counts as stopped.
inline constexpr std::chrono::seconds kLongWait{2};
inline constexpr std::chrono::seconds kLongestSilence{15};

enum class StartKeeper {
  always,
  if_bundles_are_named,  ///< For questions whose answer, without a ledger, is that there is
                         ///< nothing.
};

struct Reply {
  Message message;
  std::vector<Descriptor> descriptors;
};

/// From now on, a wait of over two seconds for the keeper is announced on stderr. The library is
/// otherwise silent.
void announce_long_waits() noexcept;

/// A client's connection to the keeper. It connects on first use, and again if the keeper has gone.
/// Whatever the deadline, a call throws Error (timed_out) once the keeper has been silent for 15 s.
/// Move-only; one thread at a time.
class KeeperConnection {
 public:
  KeeperConnection(std::filesystem::path directory, StartKeeper start);

  /// The first reply; nothing if no keeper runs and none is to be started. If the keeper goes
  /// before it answers, the next one is asked. Throws a Failure as its Error.
  std::optional<Reply> request(const Message& message, std::span<const Descriptor> descriptors,
                               const Deadline& deadline);

  /// Sends a message that has no reply. False if the keeper has gone, or none runs.
  bool post(const Message& message, const Deadline& deadline);

  /// The next message; nothing if the keeper has gone.
  std::optional<Reply> receive(const Deadline& deadline);

  /// The same, but a StillWaiting is returned too.
  std::optional<Reply> next_message(const Deadline& deadline);

  /// From now on it starts a keeper only if there is a ledger for that one to take over.
  void start_only_successors() noexcept { start_ = StartKeeper::if_bundles_are_named; }

  void hang_up() noexcept { socket_ = {}; }

  /// Empty while there is no connection.
  [[nodiscard]] const Descriptor& socket() const noexcept { return socket_; }

 private:
  bool connect(const Deadline& deadline);
  bool send(const Message& message, std::span<const Descriptor> descriptors,
            const Deadline& deadline);
  void await_keeper(short events, const Deadline& deadline);

  std::filesystem::path directory_;
  StartKeeper start_;
  Descriptor socket_;
  std::string awaited_;  // What the last request waits for, if that is more than the keeper.
  std::string announced_;
  Deadline::Clock::time_point asked_at_;
};

}  // namespace vramp::detail
