#include "keeper/bundle_evictions.hpp"

#include "base/log.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

/// After this long the policy stops counting on a bundle's room, and looks for other room.
constexpr std::chrono::seconds kCheckPatience{2};

/// A failure may pass, and a folder that was moved may come back.
constexpr std::chrono::seconds kPauseAfterFailure{2};

/// No tenant or storage has this id, since theirs are odd.
constexpr std::uint64_t kAllThatStays = 2;

}  // namespace

void BundleEvictions::add_occupants(std::vector<Occupant>& occupants) const {
  const Time now = Deadline::Clock::now();
  GpuBytes staying = catalog_.gpu_bytes();
  for (const Storage* storage : catalog_.unused_on_gpus()) {
    const auto attempt = attempts_.find(storage->record.id);
    const bool is_tried = attempt != attempts_.end();
    if (is_tried && (!attempt->second.check.valid() || now >= attempt->second.until)) continue;
    const GpuBytes bytes = storage->gpu_bytes();
    const std::int64_t unused_ms =
        std::chrono::duration_cast<std::chrono::milliseconds>(now - storage->last_used).count();
    add_to(staying, bytes, -1);
    occupants.push_back({.id = storage->record.id,
                         .group = storage->record.id,
                         .is_evictable = true,
                         .is_bundle = true,
                         .phase = is_tried ? Phase::leaving : Phase::running,
                         .idle_ms = unused_ms,
                         .running_ms = unused_ms,
                         .held = bytes,
                         .freed_by_eviction = bytes});
  }
  std::erase_if(staying, [](const auto& on) { return on.second == 0; });
  occupants.push_back(
      {.id = kAllThatStays, .group = kAllThatStays, .is_bundle = true, .held = staying});
}

void BundleEvictions::start(const Storage& storage, std::string reason) {
  attempts_[storage.record.id] = {start_file_check(storage.record, {}, wake_), std::move(reason),
                                  storage.record.locations,
                                  Deadline::Clock::now() + kCheckPatience};
}

std::optional<std::uint64_t> BundleEvictions::finish_checked() {
  const Time now = Deadline::Clock::now();
  std::optional<std::uint64_t> parked;
  for (auto next = attempts_.begin(); next != attempts_.end();) {
    const auto current = next++;
    Attempt& attempt = current->second;
    Storage* const storage = catalog_.storage_with_id(current->first);
    if (storage == nullptr || !catalog_.unused_on_gpus().contains(storage) ||
        attempt.locations != storage->record.locations ||
        (!attempt.check.valid() && now >= attempt.until)) {
      attempts_.erase(current);
      continue;
    }
    if (!attempt.check.valid() || !has_ended(attempt.check)) continue;
    const FileCheck check = attempt.check.get();
    const std::string name = "bundle " + quote(*storage->names.begin());
    parked = parked.value_or(0);
    if (check.state != FileCheck::State::unchanged) {
      log(text("{} stays for now, since its files {}", name,
               check.state == FileCheck::State::changed ? "have changed or gone"
                                                        : "could not be checked: " + check.cause));
      attempt.until = now + kPauseAfterFailure;
      continue;
    }
    log(text("parking {}: {}", name, attempt.reason));
    catalog_.park(*storage);
    ++*parked;
    attempts_.erase(current);
  }
  return parked;
}

}  // namespace vramp::detail
