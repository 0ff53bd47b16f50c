#include "model/hub_cache.hpp"

#include <algorithm>
#include <sstream>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "base/text_file.hpp"
#include "model/folder.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

bool path_exists(const std::filesystem::path& path) {
  std::error_code absent;
  return std::filesystem::exists(std::filesystem::symlink_status(path, absent));
}

bool looks_like_hub_id(const std::string& word) {
  const auto is_allowed = [](unsigned char one) {
    return std::isalnum(one) != 0 || one == '-' || one == '_' || one == '.' || one == '/';
  };
  return !word.empty() && std::isalnum(static_cast<unsigned char>(word.front())) != 0 &&
         word.back() != '/' && std::ranges::all_of(word, is_allowed) &&
         std::ranges::count(word, '/') <= 1;
}

std::filesystem::path repository_of(std::string id) {
  if (const std::size_t slash = id.find('/'); slash != std::string::npos)
    id.replace(slash, 1, "--");
  return hub_cache_setting() / ("models--" + id);
}

std::filesystem::path snapshot_at(const std::filesystem::path& repository, const std::string& word,
                                  const std::string& revision) {
  std::string commit = revision;
  if (const auto branch = repository / "refs" / revision; path_exists(branch))
    std::istringstream(decode_text(read_small_file(branch), branch)) >> commit;
  auto snapshot = repository / "snapshots" / commit;
  if (commit.find_first_of("/.") == std::string::npos && path_exists(snapshot)) return snapshot;
  throw Error(Errc::not_found, word,
              text("the Hugging Face cache has no revision {} of {}", quote(revision), quote(word)),
              "`hf download ID --revision REVISION` fetches it.");
}

}  // namespace

std::filesystem::path resolve_hub_id(const std::filesystem::path& word,
                                     const std::string& revision) {
  const bool is_id = !path_exists(word) && looks_like_hub_id(word);
  auto repository = is_id ? repository_of(word) : word;
  if (!revision.empty() && (is_id || path_exists(repository / "snapshots")))
    return snapshot_at(repository, word, revision);
  if (!revision.empty()) {
    throw Error(Errc::invalid_argument, shown_path(word),
                text("{} is no Hub id, so it has no revisions", quote(shown_path(word))));
  }
  // `hf download --local-dir` leaves a repository with no snapshot in the cache.
  if (!is_id || path_exists(repository / "snapshots")) return repository;
  if (!word.has_parent_path() || path_exists(word.parent_path())) return word;
  throw Error(Errc::not_found, word,
              text("{} does not exist, and is not in the Hugging Face cache", quote(word.native())),
              text("If it is a Hub id, `hf download {}` fetches it.", word.native()));
}

}  // namespace vramp::detail
