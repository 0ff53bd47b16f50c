#pragma once

#include <list>

#include "keeper/desk.hpp"

namespace vramp::detail {

/// The keeper's loop: one thread, which never blocks on a client.
class Server {
 public:
  /// Listens. The caller holds the directory's lock.
  explicit Server(const KeeperDirectory& directory);

  /// Returns once its directory has been removed, or, if asked, it has held nothing for a moment.
  enum class Stay { while_needed, for_good };
  void run(Stay stay);

 private:
  void listen();
  void poll_once();
  void restore_files();
  void accept_clients();
  [[nodiscard]] bool directory_is_removed() const;

  const KeeperDirectory& directory_;
  Ledger ledger_;
  Catalog catalog_;
  std::list<Session> sessions_;
  Admissions admissions_;
  Desk desk_;
  Descriptor listener_;
  Deadline::Clock::time_point accept_again_;
};

}  // namespace vramp::detail
