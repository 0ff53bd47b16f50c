#include "protocol/client.hpp"

#include "base/settings.hpp"
#include "protocol/remembered.hpp"

namespace vramp::detail {
namespace {

KeeperConnection connection_to_ask() {
  return {keeper_directory_setting(), StartKeeper::if_bundles_are_named};
}

Error unexpected_reply() {
  return {Errc::keeper_failure, "keeper", "the keeper's reply does not fit the request"};
}

/// Where no keeper runs, there is no bundle.
BundleRecord found_in(const std::optional<Reply>& reply, const std::string& name) {
  if (!reply) throw to_error(no_such_bundle(name));
  if (const auto* found = std::get_if<Found>(&reply->message)) return found->bundle;
  throw unexpected_reply();
}

Attachment attachment_in(KeeperConnection connection, std::optional<Reply> reply,
                         const std::string& name) {
  BundleRecord bundle = found_in(reply, name);
  const std::size_t expected =
      bundle.storage.is_parked ? 0 : kFirstPiecePosition + bundle.storage.piece_sizes.size();
  if (!reply || reply->descriptors.size() != expected) throw unexpected_reply();
  return {std::move(connection), std::move(bundle), std::move(reply->descriptors)};
}

Attachment attach_by(KeeperConnection connection, const std::string& name, const Message& request,
                     std::span<const Descriptor> descriptors, const Deadline& deadline) {
  require_valid_name(name);
  auto reply = connection.request(request, descriptors, deadline);
  return attachment_in(std::move(connection), std::move(reply), name);
}

bool is_done(const std::optional<Reply>& reply) {
  return reply && std::holds_alternative<Done>(reply->message);
}

}  // namespace

LoadClaim::LoadClaim(Claim claim, const Deadline& deadline)
    : connection_(keeper_directory_setting(), StartKeeper::always), claim_(std::move(claim)) {
  require_valid_name(claim_.bundle.name);
  auto reply = connection_.request(claim_, {}, deadline);
  if (!is_done(reply)) outcome_ = std::move(reply);
}

void LoadClaim::publish(std::vector<std::uint64_t> piece_sizes,
                        std::span<const Descriptor> descriptors, const Deadline& deadline) {
  claim_.bundle.storage.piece_sizes = std::move(piece_sizes);
  outcome_ = connection_.request(Publish{claim_.bundle, claim_.naming, claim_.attaches},
                                 descriptors, deadline);
}

Attachment LoadClaim::outcome() && {
  const std::string& name = claim_.bundle.name;
  if (!claim_.attaches) return {std::move(connection_), found_in(outcome_, name), {}};
  return attachment_in(std::move(connection_), std::move(outcome_), name);
}

Attachment request_attachment(const std::string& name, const Deadline& deadline) {
  return attach_by(connection_to_ask(), name, Attach{name}, {}, deadline);
}

std::optional<Attachment> request_attachment_if_any(const std::string& name,
                                                    const Deadline& deadline) {
  try {
    return request_attachment(name, deadline);
  } catch (const Error& error) {
    if (error.code() != Errc::not_found) throw;
    return std::nullopt;
  }
}

Attachment await_attachment(const std::string& name, const Deadline& deadline) {
  return attach_by({keeper_directory_setting(), StartKeeper::always}, name, AwaitName{name}, {},
                   deadline);
}

std::optional<Attachment> request_content(const BundleRecord& wanted, const Deadline& deadline) {
  KeeperConnection connection = connection_to_ask();
  auto reply = connection.request(AttachContent{wanted}, {}, deadline);
  if (!reply || is_done(reply)) return std::nullopt;
  return attachment_in(std::move(connection), std::move(reply), wanted.name);
}

BundleRecord request_description(const std::string& name, const Deadline& deadline) {
  require_valid_name(name);
  return found_in(connection_to_ask().request(Describe{name}, {}, deadline), name);
}

Attachment request_offer(const BundleRecord& wanted, std::span<const Descriptor> descriptors,
                         const Deadline& deadline) {
  return attach_by({keeper_directory_setting(), StartKeeper::always}, wanted.name, Offer{wanted},
                   descriptors, deadline);
}

BundleRecord request_drop(const std::string& name, const Deadline& deadline) {
  require_valid_name(name);
  const auto reply = connection_to_ask().request(Drop{name}, {}, deadline);
  RememberedNames(keeper_directory_setting()).forget(name);
  return found_in(reply, name);
}

BundleRecord request_park(const std::string& name, const Deadline& deadline) {
  require_valid_name(name);
  return found_in(connection_to_ask().request(Park{name}, {}, deadline), name);
}

KeeperListing request_listing(const Deadline& deadline, StartKeeper start) {
  KeeperConnection connection(keeper_directory_setting(), start);
  // If the keeper goes in the middle of the list, the next one is asked for all of it.
  while (auto reply = connection.request(List{}, {}, deadline)) {
    KeeperListing listing;
    listing.pid = peer_of(connection.socket()).pid;
    for (; reply; reply = connection.receive(deadline)) {
      if (is_done(reply)) return listing;
      if (auto* dropped = std::get_if<Dropped>(&reply->message)) {
        listing.dropped.push_back(std::move(dropped->bundle));
        continue;
      }
      BundleRecord found = found_in(reply, {});
      (found.storage.traits.kind == Kind::bundle ? listing.bundles : listing.objects)
          .push_back(std::move(found));
    }
  }
  return {};
}

}  // namespace vramp::detail
