#pragma once

#include <functional>
#include <map>

#include "keeper/catalog.hpp"
#include "model/file_check.hpp"
#include "scheduler/policy.hpp"

namespace vramp::detail {

/// Parks the bundles that the policy evicts, once a check has shown that their files could give
/// them back. A bundle whose check fails stays, and is tried again later.
class BundleEvictions {
 public:
  /// `wake` ends the keeper's sleep, and is called from other threads.
  BundleEvictions(Catalog& catalog, std::function<void()> wake)
      : catalog_(catalog), wake_(std::move(wake)) {}

  /// Adds the keeper's memory to `occupants`: each bundle that could go, and all the rest as one.
  void add_occupants(std::vector<Occupant>& occupants) const;

  /// `reason` is for the log.
  void start(const Storage& storage, std::string reason);

  /// Acts on the checks that have ended. Returns how many bundles it parked, or nothing if no
  /// check has ended.
  std::optional<std::uint64_t> finish_checked();

 private:
  using Time = Deadline::Clock::time_point;

  struct Attempt {
    std::future<FileCheck> check;  ///< Not valid once it has failed.
    std::string reason;
    std::vector<std::string> locations;  ///< Those that were checked.
    Time until;  ///< When a check counts as stuck, or a failed one may be repeated.
  };

  Catalog& catalog_;
  std::function<void()> wake_;
  std::map<std::uint64_t, Attempt> attempts_;  // By the storage's id.
};

}  // namespace vramp::detail
