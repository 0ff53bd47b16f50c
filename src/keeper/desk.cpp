#include "keeper/desk.hpp"

#include <algorithm>
#include <set>

#include "base/log.hpp"
#include "base/text.hpp"
#include "device/shared_region.hpp"

namespace vramp::detail {
namespace {

void require_request(bool well_formed) {
  if (!well_formed) throw Error(Errc::keeper_failure, "keeper", "the request is malformed");
}

/// Keeps every reply that repeats the record under the packet limit.
void require_bounded(const BundleRecord& bundle) {
  require_valid_name(bundle.name);
  require_request(encode_message(Found{bundle}).size() + (kMostListedUsers * sizeof(pid_t)) <=
                  kPacketLimit);
}

}  // namespace

Desk::Desk(Catalog& catalog, Admissions& admissions, std::list<Session>& sessions)
    : catalog_(catalog),
      admissions_(admissions),
      sessions_(sessions),
      grace_end_(Deadline::Clock::now() + kHandoverGrace) {}

void Desk::serve() {
  drop_deserted_objects();
  // One answer can free an older request, so go round until nothing moves.
  for (bool moved = true; moved;) {
    moved = false;
    for (Session& session : sessions_) {
      if (!session.is_open() || !session.request) continue;
      // Only an offer can both wait and need them.
      if (!try_answer(session, *session.request)) {
        if (!std::holds_alternative<Offer>(session.request->message))
          session.request->descriptors.clear();
        continue;
      }
      session.request.reset();
      moved = true;
    }
  }
  release_retired_users();
}

template <class Other>
bool Desk::answer(Session& session, const Other& message,
                  std::vector<Descriptor>& /*descriptors*/) {
  if constexpr (requires { admissions_.answer(session, message); }) {
    admissions_.answer(session, message);
  } else {
    require_request(false);
  }
  return true;
}

bool Desk::answer(Session& session, const AskHeadroom& question,
                  std::vector<Descriptor>& /*descriptors*/) {
  if (!admissions_.call_the_roll(session.requested_at, question.report.id)) return false;
  admissions_.answer(session, question);
  return true;
}

bool Desk::try_answer(Session& session, Request& request) {
  try {
    return std::visit(
        [&](const auto& message) { return this->answer(session, message, request.descriptors); },
        request.message);
  } catch (const Error& error) {
    log(text("refusing a request: {}", error.what()));
    std::string cause = error.what();
    cause.erase(std::min(cause.find(".\n"), cause.size() - 1));
    session.send(Failure{Errc::keeper_failure, "keeper", "the keeper refused: " + cause, ""});
    return true;
  }
}

bool Desk::answer(Session& session, const Claim& claim, std::vector<Descriptor>& /*descriptors*/) {
  const BundleRecord& wanted = claim.bundle;
  require_valid_name(wanted.name);
  if (is_being_loaded(wanted, session)) return false;
  if (const auto obstacle = obstacle_to_naming(wanted.name)) {
    session.send(*obstacle);
    return true;
  }
  auto storage = catalog_.storage_like(wanted.storage);
  if (storage && !storage->descriptors.empty()) {
    require_bounded({wanted.name, wanted.source, 0, 0, storage->record});
    catalog_.bind(wanted.name, wanted.source, std::move(storage));
    session.send(found(wanted.name));
    return true;
  }
  if (storage && storage->is_awaited() && in_grace()) return false;
  session.claim = wanted;
  session.send(Done{});
  return true;
}

// It needs no claim, since the keeper that granted one may have died since.
bool Desk::answer(Session& session, const Publish& publish, std::vector<Descriptor>& descriptors) {
  const BundleRecord& bundle = publish.bundle;
  const std::size_t pieces = bundle.storage.piece_sizes.size();
  require_bounded(bundle);
  require_request(pieces > 0 && pieces <= kMostPieces && descriptors.size() == 1 + pieces &&
                  bundle.storage.traits.kind == Kind::bundle);
  if (const auto obstacle = obstacle_to_naming(bundle.name)) {
    session.send(*obstacle);
    return true;
  }
  auto storage = catalog_.storage_like(bundle.storage);
  if (!storage || storage->is_awaited()) {
    storage = catalog_.make_storage(bundle.storage, std::move(descriptors));
  } else if (storage->record.is_parked != 0) {
    *storage = std::move(*catalog_.make_storage(bundle.storage, std::move(descriptors)));
    catalog_.save();
    log(text("{} is awake", quote(bundle.name)));
  }
  catalog_.bind(bundle.name, bundle.source, std::move(storage));
  session.claim.reset();
  session.send(found(bundle.name));
  return true;
}

bool Desk::answer(Session& session, const Attach& attach,
                  std::vector<Descriptor>& /*descriptors*/) {
  require_valid_name(attach.name);
  const auto entry = catalog_.entries().find(attach.name);
  if (entry == catalog_.entries().end()) {
    session.send(no_such_bundle(attach.name));
  } else if (const auto& storage = entry->second.storage; !storage->is_awaited()) {
    if (storage->record.is_parked == 0) session.used_storage = storage->record.id;
    session.send(found(attach.name), storage);
  } else if (in_grace()) {
    return false;
  } else {
    session.send(Failure{Errc::keeper_failure, attach.name,
                         text("the keeper was restarted, and the process that holds {} has not "
                              "handed it over",
                              quote(attach.name)),
                         "That process may be stopped. Let it continue, or load the model again."});
  }
  return true;
}

bool Desk::answer(Session& session, const AwaitName& wanted, std::vector<Descriptor>& descriptors) {
  require_valid_name(wanted.name);
  return catalog_.entries().contains(wanted.name) &&
         answer(session, Attach{wanted.name}, descriptors);
}

bool Desk::answer(Session& session, const Offer& offer, std::vector<Descriptor>& descriptors) {
  const BundleRecord& object = offer.bundle;
  const std::size_t pieces = object.storage.piece_sizes.size();
  require_bounded(object);
  require_request(pieces <= kMostPieces && descriptors.size() == 1 + pieces &&
                  object.storage.traits.kind != Kind::bundle);
  if (!catalog_.entries().contains(object.name)) {
    if (const auto obstacle = obstacle_to_naming(object.name)) {
      session.send(*obstacle);
      return true;
    }
    catalog_.bind(object.name, {}, catalog_.make_storage(object.storage, std::move(descriptors)));
    session.has_brought_it = true;
  }
  return answer(session, Attach{object.name}, descriptors);
}

bool Desk::answer(Session& session, const StorageHandover& handover,
                  std::vector<Descriptor>& descriptors) {
  const auto storage = catalog_.storage_with_id(handover.bundle.storage.id);
  if (!storage || storage->record.is_parked != 0) {
    session.send(Retired{});
    return true;
  }
  require_request(descriptors.size() == kFirstPiecePosition + storage->record.piece_sizes.size());
  if (storage->is_awaited()) {
    storage->descriptors = std::move(descriptors);
    log(text("{} is handed over", quote(handover.bundle.name)));
  }
  session.used_storage = storage->record.id;
  session.has_brought_it = true;
  session.send(Done{});
  return true;
}

bool Desk::answer(Session& session, const Drop& drop, std::vector<Descriptor>& /*descriptors*/) {
  require_valid_name(drop.name);
  if (!catalog_.entries().contains(drop.name)) {
    session.send(no_such_bundle(drop.name));
    return true;
  }
  const Found held = found(drop.name);
  catalog_.drop(drop.name);
  session.send(held);
  return true;
}

bool Desk::answer(Session& session, const Park& park, std::vector<Descriptor>& /*descriptors*/) {
  require_valid_name(park.name);
  const auto entry = catalog_.entries().find(park.name);
  if (entry == catalog_.entries().end() ||
      entry->second.storage->record.traits.kind != Kind::bundle) {
    session.send(no_such_bundle(park.name));
    return true;
  }
  Storage& storage = *entry->second.storage;
  if (storage.is_awaited() && in_grace()) return false;
  const BundleRecord bundle = found(park.name).bundle;
  if (bundle.users > 0 || storage.is_awaited()) {
    session.send(Failure{
        Errc::refused, park.name,
        text("cannot park {}: {} has it attached", quote(park.name),
             bundle.user_pids.empty() ? "a process" : text("process {}", bundle.user_pids[0])),
        "It can be parked once every process has let go of it."});
  } else if (storage.record.is_parked != 0 || catalog_.park(storage)) {
    log(text("parking bundle {}: a command asks for it", quote(park.name)));
    session.send(found(park.name));
  } else {
    session.send(Failure{
        Errc::file_changed, park.name,
        text("cannot park {}: its files, {}, have changed or gone, so it could not be woken",
             quote(park.name), quote(bundle.source)),
        "It is still resident."});
  }
  return true;
}

bool Desk::answer(Session& session, const List& /*list*/,
                  std::vector<Descriptor>& /*descriptors*/) {
  if (catalog_.awaits_any() && in_grace()) return false;
  for (const auto& [name, entry] : catalog_.entries()) {
    if (!entry.storage->is_awaited()) session.send(found(name));
  }
  session.send(Done{});
  return true;
}

bool Desk::in_grace() const { return Deadline::Clock::now() < grace_end_; }

bool Desk::is_being_loaded(const BundleRecord& wanted, const Session& asker) const {
  return std::any_of(sessions_.begin(), sessions_.end(), [&](const Session& other) {
    return &other != &asker && other.claim &&
           (other.claim->name == wanted.name || same_content(other.claim->storage, wanted.storage));
  });
}

Found Desk::found(const std::string& name) const {
  Found reply{catalog_.record_of(name)};
  for (const Session& session : sessions_) {
    if (session.used_storage == reply.bundle.storage.id && reply.bundle.users++ < kMostListedUsers)
      reply.bundle.user_pids.push_back(session.pid);
  }
  return reply;
}

/// A bundle may replace a bundle, but not a shared object.
std::optional<Failure> Desk::obstacle_to_naming(const std::string& name) const {
  const auto entry = catalog_.entries().find(name);
  if (entry == catalog_.entries().end()) {
    if (catalog_.entries().size() < kMostNames) return std::nullopt;
    return Failure{Errc::refused, name,
                   text("the keeper has {} names, which is the most", kMostNames),
                   "`vramp drop` some."};
  }
  const Kind kind = entry->second.storage->record.traits.kind;
  if (kind == Kind::bundle) return std::nullopt;
  return Failure{Errc::already_exists, name,
                 text("{} is the name of a shared {}", quote(name), to_string(kind)),
                 "Choose another name."};
}

void Desk::drop_deserted_objects() {
  const auto used = used_storages(sessions_, &Session::is_open);
  const auto used_by_creator = used_storages(sessions_, &Session::has_brought_it);
  std::vector<std::string> deserted;
  for (const auto& [name, entry] : catalog_.entries()) {
    Storage& storage = *entry.storage;
    const Tenure tenure = storage.record.traits.tenure;
    if (tenure == Tenure::until_dropped || storage.is_awaited() ||
        (tenure == Tenure::creator ? used_by_creator : used).contains(storage.record.id))
      continue;
    if (storage.is_inherited && tenure == Tenure::last_user) {
      storage.descriptors.clear();  // Its token then tells whether anybody is left.
      grace_end_ = Deadline::Clock::now() + kHandoverGrace;
    } else {
      deserted.push_back(name);
    }
  }
  for (const std::string& name : deserted) catalog_.drop(name);
}

void Desk::release_retired_users() {
  for (Session& session : sessions_) {
    if (!session.used_storage || catalog_.storage_with_id(*session.used_storage)) continue;
    session.used_storage.reset();
    session.send(Retired{});
    session.finish();
  }
}

}  // namespace vramp::detail
