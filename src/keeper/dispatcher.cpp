#include "keeper/dispatcher.hpp"

#include <algorithm>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/shared_region.hpp"
#include "keeper/naming.hpp"

namespace vramp::detail {
namespace {

/// How long a Park waits for the bundle's files to answer.
constexpr std::chrono::seconds kLongestCheck{10};

constexpr std::nullopt_t kAnswered = std::nullopt;

/// Ends a request with a Failure that reaches the client as it is.
struct Refused : std::exception {
  explicit Refused(Failure why) : failure(std::make_shared<Failure>(std::move(why))) {}
  std::shared_ptr<const Failure> failure;
};

void refuse_if(const std::optional<Failure>& obstacle) {
  if (obstacle) throw Refused(*obstacle);
}

void require_request(bool well_formed) {
  if (!well_formed) throw Error(Errc::keeper_failure, "keeper", "the request is malformed");
}

/// Keeps every reply that repeats the record under the packet limit.
void require_bounded(const BundleRecord& bundle) {
  require_valid_name(bundle.name);
  BundleRecord largest = bundle;
  largest.name.resize(kNameLimit);
  largest.user_pids.resize(kMostListedUsers);
  largest.storage.piece_sizes.resize(kMostPieces);
  largest.storage.locations = {std::string(kLocationsLimit, '/')};
  std::size_t location_bytes = 0;
  for (const std::string& location : bundle.storage.locations)
    location_bytes += location.size() + sizeof(std::uint32_t);
  require_request(encode_message(Found{largest}).size() <= kPacketLimit &&
                  bundle.storage.piece_sizes.size() <= kMostPieces &&
                  location_bytes <= kLocationsLimit);
}

BundleRecord with_users(BundleRecord bundle, const Storage& storage) {
  bundle.users = storage.users.size();
  bundle.user_pids.clear();
  for (const Session* user : storage.users) {
    if (bundle.user_pids.size() == kMostListedUsers) break;
    bundle.user_pids.push_back(user->pid);
  }
  return bundle;
}

Failure cannot_park(const BundleRecord& bundle, Errc code, std::string_view cause,
                    std::string advice) {
  return {code, bundle.name, text("cannot park {}: {}", quote(bundle.name), cause),
          std::move(advice)};
}

}  // namespace

Dispatcher::Dispatcher(Catalog& catalog, Admissions& admissions, Sessions& sessions)
    : catalog_(catalog),
      admissions_(admissions),
      sessions_(sessions),
      grace_end_(Deadline::Clock::now() + kHandoverGrace) {}

void Dispatcher::serve() {
  const auto is_answered = [&](Session* session) {
    if (!session->is_open() || !session->request) return false;
    if (const Wait wait = try_answer(*session, *session->request)) {
      session->say_waiting_for(*wait);
      return false;
    }
    session->end_request();
    return true;
  };
  // One answer can free an older request, so go round until nothing moves.
  for (bool moved = true; moved;) moved = sessions_.asking().remove_if(is_answered) > 0;
  for (Session* user : catalog_.take_users_to_notify()) user->send(Retired{});
}

void Dispatcher::forget(Session& session) {
  loads_.erase(&session);
  Storage* const storage = std::exchange(session.used_storage, nullptr);
  if (storage == nullptr) return;
  const bool outlasts_it = !storage->is_dropped();
  catalog_.remove_user(*storage, session);
  if (outlasts_it) drop_if_deserted(*storage);
}

template <class Other>
Dispatcher::Wait Dispatcher::answer(Session& session, const Other& message, Request& /*request*/) {
  if constexpr (requires { admissions_.answer(session, message); }) {
    admissions_.answer(session, message);
  } else {
    require_request(false);
  }
  return kAnswered;
}

Dispatcher::Wait Dispatcher::answer(Session& session, const AskHeadroom& question,
                                    Request& request) {
  if (!admissions_.request_fresh_reports(request.received_at, question.report.id))
    return "the other processes to report their memory";
  admissions_.answer(session, question);
  return kAnswered;
}

Dispatcher::Wait Dispatcher::try_answer(Session& session, Request& request) {
  try {
    Wait wait =
        std::visit([&](const auto& message) { return this->answer(session, message, request); },
                   request.message);
    // Only an offer can both wait and need them.
    if (!std::holds_alternative<Offer>(request.message)) request.descriptors.clear();
    return wait;
  } catch (const Refused& refused) {
    session.send(*refused.failure);
  } catch (const Error& error) {
    log(text("refusing a request: {}", error.what()));
    session.send(error.code() == std::errc::too_many_files_open
                     ? keeper_has_no_descriptors()
                     : Failure{Errc::keeper_failure, "keeper",
                               "the keeper refused: " + cause_of(error), ""});
  }
  loads_.erase(&session);
  return kAnswered;
}

Dispatcher::Wait Dispatcher::answer(Session& session, const Claim& claim, Request& /*request*/) {
  const BundleRecord& wanted = claim.bundle;
  const bool attaches = claim.attaches;
  require_bounded(wanted);
  if (Wait wait = other_load_of(wanted, session)) return wait;
  const BundleRecord bundle = named(session, wanted, claim.naming, attaches);
  if (claim.naming == Naming::keep) {
    if (!needs_waking(wanted)) return show(session, bundle.name, attaches);
  } else if (Storage* storage = catalog_.storage_like(wanted.storage);
             storage != nullptr && storage->descriptors) {
    give_name(bundle, *storage);
    return show(session, bundle.name, attaches);
  } else if (Wait wait = handover_of(storage)) {
    return wait;
  }
  loads_[&session] = wanted;
  session.send(Done{});
  return kAnswered;
}

// It needs no claim, since the keeper that granted one may have died since.
Dispatcher::Wait Dispatcher::answer(Session& session, const Publish& publish, Request& request) {
  BundleRecord bundle = publish.bundle;
  const bool attaches = publish.attaches;
  loads_.erase(&session);
  // This is tried again if show() has to wait, and by then the descriptors are gone.
  if (publish.naming == Naming::keep && !needs_waking(bundle))
    return show(session, bundle.name, attaches);
  const std::size_t pieces = bundle.storage.piece_sizes.size();
  require_bounded(bundle);
  require_request(pieces > 0 && request.descriptors.size() == 1 + pieces &&
                  bundle.storage.traits.kind == Kind::bundle);
  bundle = named(session, bundle, publish.naming, attaches);
  Storage* storage = publish.naming == Naming::keep ? catalog_.storage_named(bundle.name)
                                                    : catalog_.storage_like(bundle.storage);
  if (storage == nullptr || storage->is_awaited()) {
    storage = &catalog_.add(bundle, std::move(request.descriptors));
  } else if (storage->is_parked()) {
    catalog_.wake(*storage, bundle.storage, std::move(request.descriptors));
  }
  if (publish.naming != Naming::keep) give_name(bundle, *storage);
  return show(session, bundle.name, attaches);
}

Dispatcher::Wait Dispatcher::answer(Session& session, const Attach& attach, Request& /*request*/) {
  return show(session, attach.name, true);
}

Dispatcher::Wait Dispatcher::answer(Session& session, const Describe& describe,
                                    Request& /*request*/) {
  return show(session, describe.name, false);
}

Dispatcher::Wait Dispatcher::answer(Session& session, const AttachContent& wanted,
                                    Request& /*request*/) {
  require_bounded(wanted.bundle);
  Storage* const storage = catalog_.storage_like(wanted.bundle.storage);
  if (Wait wait = handover_of(storage)) return wait;
  if (storage == nullptr || !storage->descriptors) {
    session.send(Done{});
    return kAnswered;
  }
  catalog_.note_location(*storage, wanted.bundle.storage.locations);
  return show(session, *storage->names.begin(), true);
}

Dispatcher::Wait Dispatcher::answer(Session& session, const AwaitName& wanted,
                                    Request& /*request*/) {
  require_valid_name(wanted.name);
  if (!catalog_.entries().contains(wanted.name)) return "a process to create " + quote(wanted.name);
  return show(session, wanted.name, true);
}

Dispatcher::Wait Dispatcher::answer(Session& session, const Offer& offer, Request& request) {
  const BundleRecord& object = offer.bundle;
  require_bounded(object);
  require_request(request.descriptors.size() == 1 + object.storage.piece_sizes.size() &&
                  object.storage.traits.kind != Kind::bundle && session.used_storage == nullptr);
  if (!catalog_.entries().contains(object.name)) {
    refuse_if(sessions_.obstacle_to_attaching(session));
    refuse_if(obstacle_to_naming(catalog_, object.name));
    catalog_.add(object, std::move(request.descriptors));
    session.has_brought_it = true;
  }
  return show(session, object.name, true);
}

Dispatcher::Wait Dispatcher::answer(Session& session, const StorageHandover& handover,
                                    Request& request) {
  require_bounded(handover.bundle);
  Storage* storage = catalog_.storage_with_id(handover.bundle.storage.id);
  require_request(session.used_storage == nullptr);
  if (storage != nullptr && storage->is_parked()) {
    session.send(Retired{});
    return kAnswered;
  }
  if (storage == nullptr) {
    storage = &catalog_.add_dropped(handover.bundle);
  } else if (storage->is_awaited()) {
    require_request(request.descriptors.size() ==
                    kFirstPiecePosition + storage->record.piece_sizes.size());
    catalog_.take_over(*storage, std::move(request.descriptors));
    log(text("{} is handed over", quote(handover.bundle.name)));
  }
  add_user(session, *storage);
  session.has_brought_it = true;
  session.send(storage->is_dropped() ? Message(Retired{}) : Done{});
  return kAnswered;
}

Dispatcher::Wait Dispatcher::answer(Session& session, const Drop& drop, Request& /*request*/) {
  std::ignore = storage_named(drop.name);
  const Found held = found(drop.name);
  catalog_.drop(drop.name);
  session.send(held);
  return kAnswered;
}

// All of this is decided again when the check has ended, since the name may have changed by then.
Dispatcher::Wait Dispatcher::answer(Session& session, const Park& park, Request& request) {
  Storage& storage = storage_named(park.name);
  if (storage.record.traits.kind != Kind::bundle) throw Refused(no_such_bundle(park.name));
  if (Wait wait = handover_of(&storage)) return wait;
  const BundleRecord bundle = found(park.name).bundle;
  if (bundle.users > 0 || storage.is_awaited()) {
    const std::string user =
        bundle.user_pids.empty() ? "a process" : text("process {}", bundle.user_pids[0]);
    throw Refused(cannot_park(bundle, Errc::refused, user + " has it attached",
                              "It can be parked once every process has let go of it."));
  }
  if (storage.record.locations.empty()) {
    throw Refused(cannot_park(bundle, Errc::refused, "no local file could give it back",
                              "It is still resident. `vramp drop` frees it."));
  }
  if (!storage.is_parked()) {
    if (std::exchange(request.checked_storage, storage.record.id) != storage.record.id)
      request.check = start_file_check(storage.record, {}, sessions_.waker());
    const std::string files = text("its files, {},", quote(bundle.source));
    const char* const assurance = "It is still resident.";
    if (!has_ended(request.check)) {
      if (Deadline::Clock::now() < request.received_at + kLongestCheck)
        return text("the files of {} to open", quote(park.name));
      throw Refused(cannot_park(bundle, Errc::timed_out,
                                text("{} have not opened in {} s", files, kLongestCheck.count()),
                                assurance));
    }
    const FileCheck check = request.check.get();
    if (check.state == FileCheck::State::changed)
      throw Refused(cannot_park(bundle, Errc::file_changed,
                                files + " have changed or gone, so it could not be woken",
                                assurance));
    if (check.state == FileCheck::State::unreadable)
      throw Refused(cannot_park(bundle, Errc::keeper_failure,
                                "the keeper could not check its files: " + check.cause,
                                "It is still resident. Try again once that is mended."));
    catalog_.park(storage);
    log(text("parking bundle {}: a command asks for it", quote(park.name)));
  }
  session.send(found(park.name));
  return kAnswered;
}

Dispatcher::Wait Dispatcher::answer(Session& session, const List& /*list*/, Request& /*request*/) {
  if (Wait wait = catalog_.awaited().empty() ? kAnswered : handover_of(*catalog_.awaited().begin()))
    return wait;
  for (const auto& [name, entry] : catalog_.entries()) {
    if (!entry.storage->is_awaited()) session.send(found(name));
  }
  for (const Storage* storage : catalog_.dropped())
    session.send(Dropped{with_users(storage->last_name, *storage)});
  session.send(Done{});
  return kAnswered;
}

Dispatcher::Wait Dispatcher::show(Session& session, const std::string& name, bool attaches) {
  Storage& storage = storage_named(name);
  if (Wait wait = handover_of(&storage)) return wait;
  if (storage.is_awaited()) {
    throw Refused({Errc::keeper_failure, name,
                   text("the keeper was restarted, and the process that holds {} has not handed "
                        "it over",
                        quote(name)),
                   "That process may be stopped. Let it continue, or load the model again."});
  }
  if (attaches && !storage.is_parked()) {
    require_request(session.used_storage == nullptr);
    refuse_if(sessions_.obstacle_to_attaching(session));
    add_user(session, storage);
  }
  session.send(found(name), attaches ? storage.descriptors : nullptr);
  return kAnswered;
}

BundleRecord Dispatcher::named(const Session& session, BundleRecord wanted, Naming naming,
                               bool attaches) const {
  if (attaches) refuse_if(sessions_.obstacle_to_attaching(session));
  if (naming == Naming::keep) return wanted;
  if (naming == Naming::choose) choose_name(catalog_, wanted);
  require_valid_name(wanted.name);
  refuse_if(obstacle_to_naming(catalog_, wanted.name));
  return wanted;
}

void Dispatcher::give_name(const BundleRecord& bundle, Storage& storage) {
  catalog_.note_location(storage, bundle.storage.locations);
  catalog_.bind(bundle, storage);
}

bool Dispatcher::needs_waking(const BundleRecord& wanted) const {
  const Storage* const storage = catalog_.storage_named(wanted.name);
  return storage != nullptr && storage->is_parked() &&
         same_content(storage->record, wanted.storage);
}

Dispatcher::Wait Dispatcher::other_load_of(const BundleRecord& wanted, const Session& asker) const {
  for (const auto& [loader, load] : loads_) {
    if (loader != &asker &&
        (load.name == wanted.name || same_content(load.storage, wanted.storage)))
      return text("process {} to finish loading {}", loader->pid, quote(load.name));
  }
  return kAnswered;
}

Dispatcher::Wait Dispatcher::handover_of(const Storage* storage) const {
  if (storage == nullptr || !storage->is_awaited() || Deadline::Clock::now() >= grace_end_)
    return kAnswered;
  return text("the holders of {} to hand it to the new keeper", quote(*storage->names.begin()));
}

Storage& Dispatcher::storage_named(const std::string& name) const {
  require_valid_name(name);
  Storage* const storage = catalog_.storage_named(name);
  if (storage == nullptr) throw Refused(no_such_bundle(name));
  return *storage;
}

Found Dispatcher::found(const std::string& name) const {
  return {with_users(catalog_.record_of(name), storage_named(name))};
}

void Dispatcher::add_user(Session& session, Storage& storage) {
  session.used_storage = &storage;
  catalog_.add_user(storage, session);
}

void Dispatcher::drop_if_deserted(Storage& storage) {
  const Tenure tenure = storage.record.traits.tenure;
  const auto keeps_it = [&](const Session* user) {
    return tenure == Tenure::last_user || user->has_brought_it;
  };
  if (tenure == Tenure::until_dropped || std::ranges::any_of(storage.users, keeps_it)) return;
  if (storage.is_inherited && tenure == Tenure::last_user) {
    catalog_.await_again(storage);  // Its token then tells whether anybody is left.
    grace_end_ = Deadline::Clock::now() + kHandoverGrace;
  } else {
    catalog_.drop(std::string(*storage.names.begin()));
  }
}

}  // namespace vramp::detail
