#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/fields.hpp"
#include "protocol/reading.hpp"
#include "protocol/tenancy.hpp"
#include "protocol/traits.hpp"
#include "vramp/error.hpp"

// What clients and the keeper say to each other. A packet is one record (base/fields.hpp), whose
// kind is its position in Message, counted from 1. A client sends one request at a time.

namespace vramp::detail {

inline constexpr std::size_t kNameLimit = 255;

inline constexpr std::size_t kMostNames = 65536;
inline constexpr std::size_t kMostListedUsers = 256;
inline constexpr std::size_t kLocationsLimit = 4200;  ///< In bytes; the longest path fits.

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
  bool is_parked = false;  ///< It then has no descriptors, and is read from its files again.

  /// Where the model's files have been found, the latest first, with links resolved. Any of these
  /// that still has the content can wake the storage. One that was copied from memory or a URL has
  /// none.
  std::vector<std::string> locations{};
  Reading reading{};

  static auto fields(auto& self) {
    return std::tuple(field(1, self.id), field(2, self.content), field(3, self.device_uuid),
                      field(4, self.bytes), field(5, self.tensors), field(6, self.piece_sizes),
                      field(7, self.traits), field(8, self.is_parked), field(9, self.locations),
                      field(10, self.reading));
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
  std::string source;            ///< The path as the user gave it, made absolute.
  std::uint64_t generation = 0;  ///< Given by the keeper.
  std::uint64_t users = 0;       ///< Likewise.
  StorageRecord storage;
  std::vector<std::int32_t> user_pids{};  ///< The first of them, as the keeper knows them.

  /// Whether the name comes from the path, so that a later version of the model may take it over.
  bool has_default_name = false;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.name), field(2, self.source), field(3, self.generation),
                      field(4, self.users), field(5, self.storage), field(6, self.user_pids),
                      field(7, self.has_default_name));
  }
};

/// A message that is about one bundle. `Tag` only tells the kinds apart.
template <class Tag>
struct AboutBundle {
  BundleRecord bundle;
  static auto fields(auto& self) { return std::tuple(field(1, self.bundle)); }
};

template <class Tag>
struct AboutName {
  std::string name;
  static auto fields(auto& self) { return std::tuple(field(1, self.name)); }
};

template <class Tag>
struct Signal {
  static auto fields(auto& /*self*/) { return std::tuple(); }
};

/// What a load does to the name in its record.
enum class Naming : std::uint8_t {
  /// The name gets the content, whatever it held.
  replace,

  /// The content takes over the default name of an earlier version of the same model, or keeps a
  /// name that it has. Otherwise it gets the first of NAME, NAME-2 and so on that is free.
  choose,

  /// No name changes. The load wakes the name's storage, and is discarded if the name no longer
  /// has that content.
  keep,
};

/// A step of a load. The answer that ends the load is that to Attach if it `attaches`, and else
/// that to Describe, so no other request can come between the two.
template <class Tag>
struct LoadStep {
  BundleRecord bundle;
  Naming naming = Naming::replace;
  bool attaches = false;
  static auto fields(auto& self) {
    return std::tuple(field(1, self.bundle), field(2, self.naming), field(3, self.attaches));
  }
};

/// Ends the load at once if there is nothing to read. Otherwise Done, and this connection is the
/// one that reads the files, until it publishes or closes. Others who claim them wait for that.
using Claim = LoadStep<struct ClaimTag>;

/// With the manifest and the pieces. It ends the load.
using Publish = LoadStep<struct PublishTag>;

/// Found, with the storage's descriptors. The connection then counts as a user until it closes.
using Attach = AboutName<struct AttachTag>;

/// As Attach, for the storage that has this content, under any name. Done if none is awake.
using AttachContent = AboutBundle<struct AttachContentTag>;

/// Found, without becoming a user.
using Describe = AboutName<struct DescribeTag>;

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

/// Tells a tenant to wake, since the rest of its group runs or is about to.
using WakeRequest = Signal<struct WakeRequestTag>;

/// Tells a tenant to report now.
using ReportRequest = Signal<struct ReportRequestTag>;

/// Found for each name, Dropped for each storage that has only users left, then Done.
using List = Signal<struct ListTag>;

using Found = AboutBundle<struct FoundTag>;
using Dropped = AboutBundle<struct DroppedTag>;
using Done = Signal<struct DoneTag>;

/// What a request is waiting for. It is repeated every second until the answer, so that a client
/// can tell a long wait from a keeper that has stopped.
struct StillWaiting {
  std::string subject;
  static auto fields(auto& self) { return std::tuple(field(1, self.subject)); }
};

/// The storage has no name left, so the keeper has let go of it. Users get this unasked, and stay
/// connected so that their memory is still counted.
using Retired = Signal<struct RetiredTag>;

/// Can answer any request.
struct Failure {
  Errc code = Errc::keeper_failure;
  std::string subject;
  std::string cause;
  std::string advice;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.code), field(2, self.subject), field(3, self.cause),
                      field(4, self.advice));
  }
};

/// A message of a later version. The keeper refuses it, and a client ignores it.
using UnknownMessage = Signal<struct UnknownTag>;

/// A new message goes just before the last, so that the others keep their kinds.
using Message =
    std::variant<Failure, Claim, Publish, Attach, StorageHandover, Drop, List, Found, Done, Retired,
                 AwaitName, Offer, Park, TenantReport, Grant, Refusal, Eviction, WakeRequest,
                 AskHeadroom, Headroom, AskPlace, Place, AskOverview, TenantView, Overview,
                 ReportRequest, AttachContent, Describe, Dropped, StillWaiting, UnknownMessage>;

std::string encode_message(const Message& message);

/// Throws Error (keeper_failure) for garbage, and for a packet of the first release.
Message decode_message(std::string_view packet);

/// Throws Error (invalid_argument) unless `name` is 1 to kNameLimit bytes of UTF-8, without NUL.
void require_valid_name(std::string_view name);

Failure no_such_bundle(const std::string& name);
Failure keeper_has_no_descriptors();
Error to_error(const Failure& failure);

}  // namespace vramp::detail
