#pragma once

#include <csignal>

#include "base/text.hpp"
#include "protocol/client.hpp"
#include "support/support.hpp"

namespace vramp::test {

/// Points VRAMP_DIR at a new folder. Removing that ends whichever keeper has started there.
struct OwnKeeper {
  TempFolder folder;
  fs::path directory = folder.path() / "keeper";
  ScopedVariable variable{"VRAMP_DIR", directory};

  [[nodiscard]] static pid_t pid() { return request_listing({}).pid.value_or(0); }

  static void kill_keeper() {
    const pid_t victim = pid();
    ASSERT_GT(victim, 0);
    kill(victim, SIGKILL);
    ASSERT_TRUE(eventually([&] { return has_exited(victim); }));
  }

  /// Without a parent that reaps, it stays a zombie, which has no program.
  static bool has_exited(pid_t process) {
    std::error_code gone;
    return fs::read_symlink(text("/proc/{}/exe", process), gone).empty();
  }

  [[nodiscard]] static std::vector<std::string> names() {
    std::vector<std::string> all;
    for (const BundleInfo& bundle : list_bundles()) all.push_back(bundle.name);
    return all;
  }
};

}  // namespace vramp::test
