#include "program/pools.hpp"

#include "program/captures.hpp"

namespace vramp::detail {

void note_pooled_free(const ProgramBlock& block) {
  with_pools([&](ServedPools& served) {
    pools_may_hold_too_much() = true;
    if (const auto use = served.pools.find(block.pool); use != served.pools.end())
      use->second.used -= std::min(block.bytes.size(), use->second.used);
  });
}

void apply_release_thresholds() {
  std::atomic<bool>& may_hold_too_much = pools_may_hold_too_much();
  if (!may_hold_too_much || !may_hold_too_much.exchange(false)) return;
  const std::size_t keep = with_pools([](const ServedPools& served) {
    return served.bytes_to_keep(
        [](CUmemoryPool /*handle*/, const PoolUse& use) { return use.release_threshold; });
  });
  bool is_done = false;
  outside_captures([&] { is_done = program_heap().trim_finished(keep); });
  if (!is_done) may_hold_too_much = true;
}

}  // namespace vramp::detail
