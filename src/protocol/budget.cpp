#include "protocol/budget.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <nlohmann/json.hpp>
#include <sys/vfs.h>
#include <unistd.h>

#include <utility>

#include "base/failure.hpp"
#include "base/replacement.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "base/text_file.hpp"
#include "transfer/source_file.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr int kBudgetVersion = 1;

/// These keep a damaged file from exhausting the keeper's stack or memory.
constexpr int kDeepestBudget = 16;
constexpr std::uint64_t kLargestBudgetFile = 1U << 20U;

/// The one that counts comes first.
std::vector<std::filesystem::path> budget_files(const KeeperDirectory& directory) {
  std::vector<std::filesystem::path> files{directory.path() / "budget.json"};
  const auto home = environment("HOME");
  const auto settings = environment("XDG_CONFIG_HOME");
  if (directory.path() == default_keeper_directory() && (home || settings))
    files.push_back(std::filesystem::path(settings.value_or(home.value_or("") + "/.config")) /
                    "vramp/budget.json");
  return files;
}

std::int64_t size_in(const nlohmann::json& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > kLargestSize)
    throw std::invalid_argument(text("{} is not a count of bytes", quote(value.dump())));
  return value.get<std::int64_t>();
}

Budget parse_budget(const SourceFile& file) {
  if (file.stamp().bytes > kLargestBudgetFile) throw std::invalid_argument("it is too large");
  const auto json = nlohmann::json::parse(
      decode_text(file.read_text(0, file.stamp().bytes), file.path()),
      [](int depth, nlohmann::json::parse_event_t /*event*/, const nlohmann::json& /*value*/) {
        if (depth > kDeepestBudget) throw std::invalid_argument("it is nested too deeply");
        return true;
      });
  if (json.at("version") != kBudgetVersion) throw std::invalid_argument("it is of another version");
  Budget budget;
  for (const auto& [uuid, bytes] : json.at("gpus").get_ref<const nlohmann::json::object_t&>())
    budget.gpus[uuid] = size_in(bytes);
  if (!json.at("host").is_null()) budget.host = size_in(json.at("host"));
  budget.spill = json.at("spill");
  return budget;
}

Error no_budget(const std::filesystem::path& path, std::string cause) {
  if (cause.starts_with("[json.")) cause.erase(0, cause.find(' ') + 1);
  return {Errc::invalid_file, path, text("{} is no budget: {:.200}", quote(path.native()), cause),
          "Remove it, and set the budget again. Until then the keeper goes by the last budget "
          "that it could read, or by none."};
}

}  // namespace

Budget Budget::read(const KeeperDirectory& directory) {
  for (const auto& path : budget_files(directory)) {
    if (access(path.c_str(), F_OK) != 0) continue;
    std::error_code left_for_open_to_report;
    if (!std::filesystem::is_regular_file(path, left_for_open_to_report))
      throw no_budget(path, "it is not a regular file");
    // The keeper reads it, and must not wait for whoever has a lease on it.
    const SourceFile file(path, Descriptor::open(path, O_RDONLY | O_NONBLOCK));
    try {
      return parse_budget(file);
    } catch (const std::exception& error) {
      throw no_budget(path, cause_of(error));
    }
  }
  return {};
}

void Budget::write(const KeeperDirectory& directory) const {
  if (!is_utf8(spill))
    throw Error(Errc::invalid_argument, spill, text("{} is not UTF-8", quote(spill)));
  const nlohmann::json json{{"version", kBudgetVersion},
                            {"gpus", gpus},
                            {"host", host ? nlohmann::json(*host) : nullptr},
                            {"spill", spill}};
  const std::string contents = json.dump(2) + '\n';
  for (const auto& path : budget_files(directory)) {
    std::error_code reported_below;
    std::filesystem::create_directories(path.parent_path(), reported_below);
    Replacement file(path, contents.size());
    write_all(file.descriptor().get(), bytes_of(contents), path);
    file.commit(Replacement::Sync::yes);
  }
}

std::string Budget::spill_folder() const {
  if (!spill.empty()) return spill;
  for (const std::string& folder : {std::string("/var/tmp"), environment("HOME").value_or("")}) {
    struct statfs disk{};
    if (access(folder.c_str(), W_OK) == 0 && statfs(folder.c_str(), &disk) == 0 &&
        disk.f_type != TMPFS_MAGIC && std::cmp_not_equal(disk.f_type, RAMFS_MAGIC))
      return folder;
  }
  return {};
}

}  // namespace vramp::detail
