#include "ipc/publication.hpp"

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "ipc/liveness_poller.hpp"

namespace vramp::detail {
namespace {

constexpr std::uint64_t kSubscribersByte = kPeerSlots;

/// A pid would not do between namespaces.
struct ProcessIdentity {
  std::uint64_t number = unpredictable_number();
};

}  // namespace

bool is_published_here(const Traits& traits) {
  return traits.legacy.creator == process_local<ProcessIdentity>().number;
}

std::shared_ptr<NamedObject> Publication::offer(std::string_view name, Blueprint blueprint,
                                                const Deadline& deadline) {
  blueprint.traits.tenure = Tenure::creator;
  blueprint.traits.legacy.creator = process_local<ProcessIdentity>().number;
  object_ = NamedObject::create(name, blueprint, {.deadline = deadline});
  marks_->probe = object_->open_for_locks();
  return object_;
}

Publication::~Publication() {
  if (!marks_->probe) return;
  object_->control().withdrawn = 1;
  const auto is_still_open = [marks = marks_] {
    return is_byte_locked(marks->probe.get(), kSubscribersByte);
  };
  if (is_still_open()) failure_of([&] { begin_polling(nullptr, is_still_open); });
}

Subscription::Subscription(const NamedObject& object) : lock_(object.open_for_locks()) {
  try_lock_byte(lock_.get(), kSubscribersByte, ByteLock::shared, object.name());
  if (object.control().withdrawn == 0) return;
  throw Error(Errc::not_found, object.name(), text("{} is no longer published", object.title()));
}

}  // namespace vramp::detail
