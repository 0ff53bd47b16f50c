#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "share/connection.hpp"

// The requests that a process makes of the keeper in VRAMP_DIR.

namespace vramp::detail {

/// A process's turn to load a model. If it ends without publish(), the next claimant gets the turn.
class LoadClaim {
 public:
  /// Waits while another process is loading the same content, or into the same name.
  LoadClaim(BundleRecord wanted, const Deadline& deadline);

  /// The bundle, if its content was there already; then there is nothing to load.
  [[nodiscard]] const std::optional<BundleRecord>& resident() const noexcept { return resident_; }

  /// `descriptors` are the manifest, then the pieces.
  BundleRecord publish(std::vector<std::uint64_t> piece_sizes,
                       std::span<const Descriptor> descriptors, const Deadline& deadline);

 private:
  KeeperConnection connection_;
  BundleRecord wanted_;
  std::optional<BundleRecord> resident_;
};

/// All that is needed to map a bundle and to take a Lease on it.
struct Attachment {
  KeeperConnection connection;
  BundleRecord bundle;
  std::vector<Descriptor> descriptors;
};

Attachment request_attachment(const std::string& name, const Deadline& deadline);
std::optional<Attachment> request_attachment_if_any(const std::string& name,
                                                    const Deadline& deadline);
Attachment await_attachment(const std::string& name, const Deadline& deadline);

/// What then has the name, which may be another's.
Attachment request_offer(const BundleRecord& wanted, std::span<const Descriptor> descriptors,
                         const Deadline& deadline);

BundleRecord request_drop(const std::string& name, const Deadline& deadline);

BundleRecord request_park(const std::string& name, const Deadline& deadline);

struct KeeperListing {
  std::optional<pid_t> pid;  ///< Nothing if no keeper runs.
  std::vector<BundleRecord> bundles;
  std::vector<BundleRecord> objects;
};

KeeperListing request_listing(const Deadline& deadline,
                              StartKeeper start = StartKeeper::if_bundles_are_named);

}  // namespace vramp::detail
