#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "protocol/connection.hpp"

// The requests that a process makes of the keeper in VRAMP_DIR.

namespace vramp::detail {

/// All that is needed to map a bundle and to take a Lease on it. A parked bundle has no
/// descriptors.
struct Attachment {
  KeeperConnection connection;
  BundleRecord bundle;
  std::vector<Descriptor> descriptors;
};

/// A process's turn to load a model. If it ends without publish(), the next claimant gets the turn.
class LoadClaim {
 public:
  /// Waits while another process is loading the same content, or into the same name.
  LoadClaim(Claim claim, const Deadline& deadline);

  /// Whether the files have to be read and published.
  [[nodiscard]] bool has_turn() const noexcept { return !outcome_; }

  /// `descriptors` are the manifest, then the pieces.
  void publish(std::vector<std::uint64_t> piece_sizes, std::span<const Descriptor> descriptors,
               const Deadline& deadline);

  /// What the name held when the load ended. It has descriptors only if the claim `attaches`.
  [[nodiscard]] Attachment outcome() &&;

 private:
  KeeperConnection connection_;
  Claim claim_;
  std::optional<Reply> outcome_;
};

Attachment request_attachment(const std::string& name, const Deadline& deadline);
std::optional<Attachment> request_attachment_if_any(const std::string& name,
                                                    const Deadline& deadline);
Attachment await_attachment(const std::string& name, const Deadline& deadline);

/// Nothing unless that content is awake under some name.
std::optional<Attachment> request_content(const BundleRecord& wanted, const Deadline& deadline);

BundleRecord request_description(const std::string& name, const Deadline& deadline);

/// What then has the name, which may be another's.
Attachment request_offer(const BundleRecord& wanted, std::span<const Descriptor> descriptors,
                         const Deadline& deadline);

BundleRecord request_drop(const std::string& name, const Deadline& deadline);

BundleRecord request_park(const std::string& name, const Deadline& deadline);

struct KeeperListing {
  std::optional<pid_t> pid;  ///< Nothing if no keeper runs.
  std::vector<BundleRecord> bundles;
  std::vector<BundleRecord> objects;
  std::vector<BundleRecord> dropped;  ///< Still attached, each under the last name that it had.
};

KeeperListing request_listing(const Deadline& deadline,
                              StartKeeper start = StartKeeper::if_bundles_are_named);

}  // namespace vramp::detail
