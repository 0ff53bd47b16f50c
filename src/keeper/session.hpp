#pragma once

#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <set>

#include "base/socket.hpp"
#include "keeper/catalog.hpp"
#include "keeper/tenancy_record.hpp"
#include "model/file_check.hpp"

namespace vramp::detail {

struct Request {
  Message message;
  std::vector<Descriptor> descriptors;
  Deadline::Clock::time_point received_at = Deadline::Clock::now();

  /// For a Park: the check of the files, and the storage that it is about.
  std::future<FileCheck> check{};
  std::uint64_t checked_storage = 0;
};

/// One client's connection. It never blocks, and reads no request until the last one's replies are
/// out, so a client that stalls or floods costs the others nothing.
class Session {
 public:
  /// It puts itself in `changed` whenever it closes, or events() may have another result.
  Session(Descriptor socket, pid_t client, std::set<Session*>& changed)
      : pid(client), socket_(std::move(socket)), changed_(changed) {}

  [[nodiscard]] int fd() const noexcept { return socket_.get(); }
  [[nodiscard]] bool is_open() const noexcept { return is_open_; }

  /// What epoll should watch for, and what to do about its answer.
  [[nodiscard]] std::uint32_t events() const noexcept;
  void on_ready(std::uint32_t events);

  void send(const Message& message, SharedDescriptors descriptors = nullptr);

  /// Tells the client what its request waits for, unless it was told so within the last second.
  void say_waiting_for(const std::string& subject);

  /// Lets it read the next request.
  void end_request();

  /// Closes once all that was sent is out.
  void finish();

  const pid_t pid;  ///< 0 if the client is in a namespace that the keeper cannot see.
  std::optional<Request> request;  ///< Read, and not answered yet.
  Storage* used_storage = nullptr;
  std::unique_ptr<TenancyRecord> tenancy;
  bool has_brought_it = false;  ///< By an offer or a handover.

 private:
  struct Outgoing {
    std::string packet;
    SharedDescriptors descriptors;
  };

  void read();
  void flush();
  void close();

  Descriptor socket_;
  std::set<Session*>& changed_;
  std::deque<Outgoing> outbox_;
  std::string said_;
  Deadline::Clock::time_point said_at_;
  bool is_open_ = true;
  bool finishing_ = false;
};

}  // namespace vramp::detail
