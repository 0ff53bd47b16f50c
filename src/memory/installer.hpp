#pragma once

#include <thread>

#include "base/mutex.hpp"
#include "vramp/installation.hpp"
#include "vramp/manager.hpp"

namespace vramp::detail {

/// A device's installation and its current resource. Thread-safe.
class Installer {
 public:
  static Installer& of(Device& device);
  Installer(Device& device, Manager& manager);

  Installation install(const InstallationRequest& request);
  [[nodiscard]] InstallationState state() const;

  [[nodiscard]] std::shared_ptr<Resource> current() const;
  std::shared_ptr<Resource> replace_current(std::shared_ptr<Resource> resource);

 private:
  /// All that a reader sees. A transaction changes it in one step.
  struct Record {
    std::shared_ptr<Resource> current;
    std::optional<InstallationRequest> installed;
    std::uint64_t generation = 0;
    Handover handover = Handover::granted;  ///< The last answer to making the manager current.
    bool replaced = false;
  };

  class Transaction;

  [[nodiscard]] InstallationState describe(const Record& record) const;
  [[nodiscard]] Record read() const;
  void publish(Record record);

  Device& device_;
  Manager& manager_;
  std::shared_ptr<Resource> manager_as_resource_;

  Mutex transaction_mutex_;  // Held while the program's hand_over() runs; readers do not wait.
  std::atomic<std::thread::id> transacting_;
  mutable Mutex record_mutex_;
  Record record_ GUARDED_BY(record_mutex_);
};

}  // namespace vramp::detail
