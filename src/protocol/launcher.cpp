#include "protocol/launcher.hpp"

#include "base/detached.hpp"
#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

void launch_keeper(const KeeperDirectory& directory, const Deadline& deadline) {
  const std::string complaint = start_detached({directory.path()}, "the keeper", deadline);
  if (complaint.empty()) return;
  throw Error(
      Errc::keeper_failure, directory.path(),
      text("the keeper did not start in {}: {}", quote(directory.path().native()), complaint));
}

}  // namespace vramp::detail
