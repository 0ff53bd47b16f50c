#pragma once

#include "keeper/dispatcher.hpp"

namespace vramp::detail {

/// The keeper's loop: one thread, which never blocks on a client or on a model's files.
class Server {
 public:
  /// Listens. The caller holds the directory's lock.
  explicit Server(const KeeperDirectory& directory);

  /// Returns once its directory has been removed, or, if asked, it has held nothing for a moment.
  enum class Stay { while_needed, for_good };
  void run(Stay stay);

 private:
  void listen();
  [[nodiscard]] std::chrono::milliseconds longest_sleep() const;
  void serve();
  bool remove_closed_sessions();
  void look_at_files();
  [[nodiscard]] bool directory_is_removed() const;

  const KeeperDirectory& directory_;
  Ledger ledger_;
  Catalog catalog_;
  Sessions sessions_;
  Admissions admissions_;
  Dispatcher dispatcher_;
  Deadline::Clock::time_point next_look_at_files_;
};

}  // namespace vramp::detail
