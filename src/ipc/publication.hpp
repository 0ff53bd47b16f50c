#pragma once

#include "device/legacy_ipc.hpp"
#include "ipc/named_object.hpp"

// The two ends of a legacy handle that has a name. Each keeps its process from being suspended.

namespace vramp::detail {

/// The name goes with this object. The refusal to suspend lasts until every Subscription has too.
class Publication {
 public:
  Publication() = default;
  Publication(const Publication&) = delete;
  Publication& operator=(const Publication&) = delete;
  ~Publication();

  /// Once. The blueprint has the handle, which was made after this object.
  std::shared_ptr<NamedObject> offer(std::string_view name, Blueprint blueprint,
                                     const Deadline& deadline);

 private:
  struct Marks {
    Descriptor marker = mark_legacy_ipc();
    Descriptor probe{};
  };

  std::shared_ptr<Marks> marks_ = std::make_shared<Marks>();
  std::shared_ptr<NamedObject> object_;
};

/// Make it before opening the handle. Throws Error (not_found) if the Publication has gone.
class Subscription {
 public:
  explicit Subscription(const NamedObject& object);

 private:
  Descriptor marker_ = mark_legacy_ipc();
  Descriptor lock_;
};

bool is_published_here(const Traits& traits);

}  // namespace vramp::detail
