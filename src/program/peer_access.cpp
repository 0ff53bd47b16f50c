#include "program/peer_access.hpp"

#include <map>

#include "base/text.hpp"
#include "program/contexts.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

struct PeerAccess {
  /// By user and owner: whether the driver has it enabled now.
  std::map<std::pair<CUcontext, CUcontext>, bool> pairs;
};

template <class Use>
auto with_peer_access(Use use) {
  return process_local<Guarded<PeerAccess>>().with(use);
}

void switch_peer_access(bool enables) {
  with_peer_access([&](PeerAccess& access) {
    for (auto& [contexts, is_enabled] : access.pairs) {
      if (is_enabled == enables) continue;
      const Driver& driver = started_driver();
      auto [user, owner] = contexts;
      CUresult result = driver.cuCtxPushCurrent(user);
      if (result == CUDA_SUCCESS) {
        result =
            enables ? driver.cuCtxEnablePeerAccess(owner, 0) : driver.cuCtxDisablePeerAccess(owner);
        driver.cuCtxPopCurrent(&user);
      }
      if (result != CUDA_SUCCESS) {
        throw Error(Errc::device_failure, "cuda",
                    text("cannot {} peer access between its GPUs: {}",
                         enables ? "enable" : "disable", describe(result)));
      }
      is_enabled = enables;
    }
  });
}

}  // namespace

void note_peer_access(CUcontext user, CUcontext owner, bool is_enabled) {
  with_peer_access([&](PeerAccess& access) {
    if (is_enabled) {
      access.pairs[{user, owner}] = true;
    } else {
      access.pairs.erase({user, owner});
    }
  });
}

void forget_peer_access_of(CUcontext context) {
  with_peer_access([&](PeerAccess& access) {
    std::erase_if(access.pairs, [&](const auto& entry) {
      return entry.first.first == context || entry.first.second == context;
    });
  });
}

void suspend_peer_access() { switch_peer_access(false); }
void resume_peer_access() { switch_peer_access(true); }

}  // namespace vramp::detail
