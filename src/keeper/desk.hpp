#pragma once

#include <list>

#include "keeper/admissions.hpp"
#include "keeper/catalog.hpp"
#include "keeper/session.hpp"

namespace vramp::detail {

/// Answers requests, or leaves them waiting: for another client's load, a handover or a roll call.
class Desk {
 public:
  /// After a keeper's death, how long a request waits for the holders of what it asks about.
  static constexpr std::chrono::seconds kHandoverGrace{3};

  Desk(Catalog& catalog, Admissions& admissions, std::list<Session>& sessions);

  /// Answers all that can be answered now, oldest connection first.
  void serve();

 private:
  // Each returns whether it has answered.
  bool try_answer(Session& session, Request& request);
  bool answer(Session& session, const Claim& claim, std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const Publish& publish, std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const Attach& attach, std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const AwaitName& wanted, std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const Offer& offer, std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const StorageHandover& handover,
              std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const Drop& drop, std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const List& list, std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const Park& park, std::vector<Descriptor>& descriptors);
  bool answer(Session& session, const AskHeadroom& question, std::vector<Descriptor>& descriptors);
  template <class Other>
  bool answer(Session& session, const Other& message, std::vector<Descriptor>& descriptors);

  [[nodiscard]] bool in_grace() const;
  [[nodiscard]] bool is_being_loaded(const BundleRecord& wanted, const Session& asker) const;
  [[nodiscard]] Found found(const std::string& name) const;
  [[nodiscard]] std::optional<Failure> obstacle_to_naming(const std::string& name) const;
  void drop_deserted_objects();
  void release_retired_users();

  Catalog& catalog_;
  Admissions& admissions_;
  std::list<Session>& sessions_;
  Deadline::Clock::time_point grace_end_;
};

}  // namespace vramp::detail
