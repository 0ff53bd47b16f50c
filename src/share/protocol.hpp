#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "share/tenancy.hpp"
#include "share/traits.hpp"
#include "vramp/error.hpp"

// What clients and the keeper say to each other. A packet is a magic number, kProtocolVersion, the
// message's position in Message, and its fields (base/wire.hpp). The first two never change, so any
// two versions can tell that they differ. A client sends one request at a time.

namespace vramp::detail {

inline constexpr std::uint32_t kProtocolVersion = 1;
inline constexpr std::size_t kNameLimit = 255;

inline constexpr std::size_t kMostNames = 4096;
inline constexpr std::size_t kMostListedUsers = 256;

/// One copy of a model on one device, or a named object. Its descriptors travel in this order: the
/// holder's token, the manifest or the Control, then one for each piece.
struct StorageRecord {
  std::uint64_t id = 0;  ///< Given by the keeper.
  std::string content;   ///< Equal for the same, unchanged files.
  std::string device_uuid;
  std::uint64_t bytes = 0;
  std::uint64_t tensors = 0;
  std::vector<std::uint64_t> piece_sizes;
  Traits traits{};
  std::uint8_t is_parked = 0;  ///< It then has no descriptors, and is read from its files again.

  static auto fields(auto& self) {
    return std::tie(self.id, self.content, self.device_uuid, self.bytes, self.tensors,
                    self.piece_sizes, self.traits, self.is_parked);
  }
};

inline bool same_content(const StorageRecord& left, const StorageRecord& right) {
  return left.content == right.content && left.device_uuid == right.device_uuid;
}

inline constexpr std::size_t kManifestPosition = 1;
inline constexpr std::size_t kFirstPiecePosition = 2;

/// A name for a storage.
struct BundleRecord {
  std::string name;
  std::string source;
  std::uint64_t generation = 0;  ///< Given by the keeper.
  std::uint64_t users = 0;       ///< Likewise.
  StorageRecord storage;
  std::vector<std::int32_t> user_pids{};  ///< The first of them, as the keeper knows them.

  static auto fields(auto& self) {
    return std::tie(self.name, self.source, self.generation, self.users, self.storage,
                    self.user_pids);
  }
};

/// A message that is about one bundle. `Tag` only tells the kinds apart.
template <class Tag>
struct AboutBundle {
  BundleRecord bundle;
  static auto fields(auto& self) { return std::tie(self.bundle); }
};

template <class Tag>
struct AboutName {
  std::string name;
  static auto fields(auto& self) { return std::tie(self.name); }
};

template <class Tag>
struct Signal {
  static auto fields(auto& /*self*/) { return std::tie(); }
};

/// Gives the name to this content if it is resident: Found. Otherwise Done, and this connection is
/// the one that loads it, until it publishes or closes. Others who claim it wait for that.
using Claim = AboutBundle<struct ClaimTag>;

/// With the manifest and the pieces: Found.
using Publish = AboutBundle<struct PublishTag>;

/// Found, with the storage's descriptors. The connection then counts as a user until it closes.
using Attach = AboutName<struct AttachTag>;

/// As Attach, once the name exists.
using AwaitName = AboutName<struct AwaitTag>;

/// With a named object's Control and pieces, which are kept unless the name is taken. Then as
/// Attach.
using Offer = AboutBundle<struct OfferTag>;

/// Gives a new keeper the storage's descriptors: Done, as for Attach; or Retired.
using StorageHandover = AboutBundle<struct HandoverTag>;

/// Found, with what the name held.
using Drop = AboutName<struct DropTag>;

/// Found.
using Park = AboutName<struct ParkTag>;

/// A TenantView for each, then Overview.
using AskOverview = Signal<struct AskOverviewTag>;

/// To a tenant: suspend, if still idle; resume, since one of its group does; report now.
using Eviction = Signal<struct EvictionTag>;
using Summons = Signal<struct SummonsTag>;
using RollCall = Signal<struct RollCallTag>;

/// Found for each bundle, then Done.
using List = Signal<struct ListTag>;

using Found = AboutBundle<struct FoundTag>;
using Done = Signal<struct DoneTag>;

/// The storage has no name left, so the keeper has let go of it. Users get this unasked.
using Retired = Signal<struct RetiredTag>;

/// Can answer any request.
struct Failure {
  Errc code = Errc::keeper_failure;
  std::string subject;
  std::string cause;
  std::string advice;

  static auto fields(auto& self) {
    return std::tie(self.code, self.subject, self.cause, self.advice);
  }
};

using Message = std::variant<Failure, Claim, Publish, Attach, StorageHandover, Drop, List, Found,
                             Done, Retired, AwaitName, Offer, Park, TenantReport, Grant, Refusal,
                             Eviction, Summons, AskHeadroom, Headroom, AskPlace, Place, AskOverview,
                             TenantView, Overview, RollCall>;

std::string encode_message(const Message& message);

/// Throws Error (keeper_failure) for garbage and for another version.
Message decode_message(std::string_view packet);

/// Throws Error (invalid_argument) unless `name` is 1 to kNameLimit bytes of UTF-8, without NUL.
void require_valid_name(std::string_view name);

Failure no_such_bundle(const std::string& name);
Error to_error(const Failure& failure);

}  // namespace vramp::detail
