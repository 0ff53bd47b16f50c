#pragma once

#include <map>

#include "keeper/admissions.hpp"
#include "keeper/catalog.hpp"
#include "keeper/sessions.hpp"

namespace vramp::detail {

/// Answers requests, or leaves them waiting: for another client's load, a handover, a check of
/// files or for fresh reports. Each request takes effect in one step, when it is answered.
class Dispatcher {
 public:
  /// After a keeper's death, how long a request waits for the holders of what it asks about.
  static constexpr std::chrono::seconds kHandoverGrace{3};

  Dispatcher(Catalog& catalog, Admissions& admissions, Sessions& sessions);

  /// Answers all that can be answered now, the oldest request first.
  void serve();

  /// Gives up what a session that has closed was loading or using.
  void forget(Session& session);

 private:
  /// What a request has to wait for. Nothing means that it has been answered.
  using Wait = std::optional<std::string>;

  Wait try_answer(Session& session, Request& request);
  Wait answer(Session& session, const Claim& claim, Request& request);
  Wait answer(Session& session, const Publish& publish, Request& request);
  Wait answer(Session& session, const Attach& attach, Request& request);
  Wait answer(Session& session, const AttachContent& wanted, Request& request);
  Wait answer(Session& session, const Describe& describe, Request& request);
  Wait answer(Session& session, const AwaitName& wanted, Request& request);
  Wait answer(Session& session, const Offer& offer, Request& request);
  Wait answer(Session& session, const StorageHandover& handover, Request& request);
  Wait answer(Session& session, const Drop& drop, Request& request);
  Wait answer(Session& session, const List& list, Request& request);
  Wait answer(Session& session, const Park& park, Request& request);
  Wait answer(Session& session, const AskHeadroom& question, Request& request);
  template <class Other>
  Wait answer(Session& session, const Other& message, Request& request);

  /// Answers as Attach or as Describe does.
  Wait show(Session& session, const std::string& name, bool attaches);

  /// `wanted`, with the name that the load is for. It throws the refusal if it cannot have that.
  [[nodiscard]] BundleRecord named(const Session& session, BundleRecord wanted, Naming naming,
                                   bool attaches) const;
  void give_name(const BundleRecord& bundle, Storage& storage);
  [[nodiscard]] bool needs_waking(const BundleRecord& wanted) const;
  [[nodiscard]] Wait other_load_of(const BundleRecord& wanted, const Session& asker) const;
  [[nodiscard]] Wait handover_of(const Storage* storage) const;
  [[nodiscard]] Storage& storage_named(const std::string& name) const;
  [[nodiscard]] Found found(const std::string& name) const;
  void add_user(Session& session, Storage& storage);
  void drop_if_deserted(Storage& storage);

  Catalog& catalog_;
  Admissions& admissions_;
  Sessions& sessions_;
  std::map<const Session*, BundleRecord> loads_;  // What each client that has a turn is reading.
  Deadline::Clock::time_point grace_end_;
};

}  // namespace vramp::detail
