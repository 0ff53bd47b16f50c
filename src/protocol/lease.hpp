#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <thread>

#include "protocol/connection.hpp"

namespace vramp::detail {

/// Makes this process a user of a storage. If the keeper dies, a thread hands the storage to the
/// next one, starting it if need be.
class Lease {
 public:
  /// `connection` is the one on which the keeper answered Attach with `bundle` and `descriptors`.
  /// Without those, it hands nothing over.
  Lease(KeeperConnection connection, BundleRecord bundle, std::vector<Descriptor> descriptors);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  /// Whether the storage is known to have lost its last name.
  [[nodiscard]] bool retired() const noexcept { return retired_; }

 private:
  void watch() noexcept;
  bool await_keepers_death();
  bool hand_over();
  bool wait_unless_ending(int fd, int timeout_ms);

  KeeperConnection connection_;
  BundleRecord bundle_;
  std::vector<Descriptor> descriptors_;
  Descriptor wake_;
  std::atomic<bool> ending_{false};
  std::atomic<bool> retired_{false};
  ForkGuard guard_;
  std::unique_ptr<std::thread> watcher_;
};

/// Those that this process has a Lease on.
std::vector<std::uint64_t> leased_storages();

}  // namespace vramp::detail
