#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <set>

#include "base/socket.hpp"
#include "keeper/catalog.hpp"
#include "keeper/tenancy_record.hpp"

namespace vramp::detail {

struct Request {
  Message message;
  std::vector<Descriptor> descriptors;
};

/// One client's connection. It never blocks, and reads no request until the last one's replies are
/// out, so a client that stalls or floods costs the others nothing.
class Session {
 public:
  Session(Descriptor socket, pid_t client) : pid(client), socket_(std::move(socket)) {}

  [[nodiscard]] int fd() const noexcept { return socket_.get(); }
  [[nodiscard]] bool is_open() const noexcept { return static_cast<bool>(socket_); }

  /// What to poll for, and what to do about the answer.
  [[nodiscard]] short events() const noexcept;
  void on_ready(short events) noexcept;

  /// With the descriptors of `storage`, if given.
  void send(const Message& message, std::shared_ptr<const Storage> storage = nullptr);

  /// Closes once all that was sent is out.
  void finish() noexcept;

  const pid_t pid;  ///< 0 if the client is in a namespace that the keeper cannot see.
  std::optional<Request> request;     ///< Read, and not answered yet.
  std::optional<BundleRecord> claim;  ///< What this client is loading.
  std::optional<std::uint64_t> used_storage;
  std::unique_ptr<TenancyRecord> tenancy;
  Deadline::Clock::time_point requested_at;
  bool has_brought_it = false;  ///< By an offer or a handover.

 private:
  struct Outgoing {
    std::string packet;
    std::shared_ptr<const Storage> storage;
  };

  void read();
  void flush() noexcept;
  void close() noexcept;

  Descriptor socket_;
  std::deque<Outgoing> outbox_;
  bool finishing_ = false;
};

/// The ids of the storages that are used by those sessions for which `counts` holds.
template <typename Predicate>
std::set<std::uint64_t> used_storages(const std::list<Session>& sessions, Predicate counts) {
  std::set<std::uint64_t> used;
  for (const Session& session : sessions) {
    if (session.used_storage && std::invoke(counts, session)) used.insert(*session.used_storage);
  }
  return used;
}

}  // namespace vramp::detail
