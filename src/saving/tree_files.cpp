#include "saving/tree_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "base/resources.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "saving/process_ids.hpp"

namespace vramp::detail {
namespace {

namespace fs = std::filesystem;

/// All uses of one regular file.
struct Usage {
  fs::path source;
  struct stat status{};
  std::uint64_t mount = 0;
  std::string path{};
  bool has_path = false;  ///< Otherwise `path` has been deleted.
  bool is_open = false;
  bool is_appended_to = false;
  bool is_written = false;  ///< Through a descriptor that has a position, or a shared mapping.
  std::vector<FilePart> mapped{};
};

Ownership ownership_of(const struct stat& file) {
  return {file.st_uid, file.st_gid, file.st_mode & 07777U};
}

bool starts_with_any(std::string_view path, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return path.starts_with(prefix); });
}

bool is_vramps_library(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with("libvramp") ||
         (path.native().find("/vramp/") != std::string::npos &&
          (name.starts_with("_core.") || name.starts_with("libcufile.")));
}

std::vector<FilePart> joined(std::vector<FilePart> parts, std::uint64_t file_bytes) {
  std::ranges::sort(parts);
  std::vector<FilePart> all;
  for (const auto [offset, bytes] : parts) {
    if (offset >= file_bytes) break;
    if (all.empty() || all.back().offset + all.back().bytes < offset) all.push_back({offset, 0});
    FilePart& last = all.back();
    last.bytes = std::max(last.bytes, std::min(offset + bytes, file_bytes) - last.offset);
  }
  return all;
}

class FileSurvey {
 public:
  FileSurvey(fs::path state, bool standalone) : state_(std::move(state)), standalone_(standalone) {}

  void add_folder(const fs::path& folder) { folders_and_pipes_.insert(folder); }

  void add_process(pid_t pid) {
    const fs::path entry = text("/proc/{}", pid);
    if (has_exited(pid)) return;  // A zombie has no files.
    add_folder(fs::read_symlink(entry / "cwd"));
    std::ifstream variables(entry / "environ");
    for (std::string variable; std::getline(variables, variable, '\0');) {
      std::error_code gone;
      if (variable.starts_with("TMPDIR=/"))
        temporary_folders_.insert(fs::canonical(variable.substr(7), gone).native() + '/');
    }
    temporary_folders_.erase("/");
    for (const auto& link : fs::directory_iterator(entry / "fd")) add_descriptor(pid, link);
    std::ifstream maps(entry / "maps");
    for (std::string line; std::getline(maps, line);) add_mapping(pid, line);
  }

  void take_links_to_models() {
    for (const auto& link : fs::directory_iterator(state_)) {
      if (!link.is_symlink()) continue;
      const bool is_bundles = link.path().filename().native().starts_with(kBundleLinkPrefix);
      const fs::path model = fs::read_symlink(link);
      fs::remove(link);
      models_.insert(model);
      Usage* const usage = is_bundles ? use(getpid(), model) : nullptr;
      if (usage != nullptr) usage->is_open = true;  // It will be, by its path.
    }
  }

  TreeFiles finish() && {
    found_.unix_sockets = unix_sockets_among(found_.sockets);
    for (const fs::path bound : found_.unix_sockets.bound_paths)
      folders_and_pipes_.insert(bound.parent_path());
    for (const auto& [identity, usage] : usages_) place(usage);
    std::set<fs::path> with_parents;
    for (fs::path folder : folders_and_pipes_) {
      for (; is_temporary(folder / ""); folder = folder.parent_path()) with_parents.insert(folder);
    }
    for (const fs::path& folder : with_parents) {
      if (struct stat status{}; stat(folder.c_str(), &status) == 0)
        found_.folders.push_back({folder, ownership_of(status), S_ISFIFO(status.st_mode)});
    }
    return std::move(found_);
  }

 private:
  /// Null unless `link` leads to a regular file that is, or was, in a file system.
  Usage* use(pid_t pid, const fs::path& link) {
    const Descriptor file(open(link.c_str(), O_PATH | O_CLOEXEC));
    struct stat status{};
    if (!file || fstat(file.get(), &status) != 0) return nullptr;
    const std::string path = fs::read_symlink(file.self_path());
    if (path.starts_with("/dev/nvidia")) {
      throw Error(Errc::refused, std::to_string(pid),
                  text("process {} still has {} open, in a way that the driver's checkpoint does "
                       "not end",
                       pid, path));
    }
    if (S_ISSOCK(status.st_mode))
      found_.sockets[status.st_ino] = text("/proc/{}/fdinfo/{}", pid, link.filename().native());
    if (S_ISDIR(status.st_mode) || S_ISFIFO(status.st_mode)) folders_and_pipes_.insert(path);
    if (!S_ISREG(status.st_mode) || !path.starts_with('/') ||
        starts_with_any(path,
                        {"/memfd:", "/dev/zero", "/SYSV", "/anon_hugepage", "/proc/", "/sys/"}))
      return nullptr;
    const std::uint64_t mount = read_counter(text("/proc/self/fdinfo/{}", file.get()), "mnt_id:");
    Usage& usage =
        usages_.try_emplace({mount, status.st_ino}, Usage{link, status, mount}).first->second;
    struct stat named{};
    if (!usage.has_path) usage.path = path;
    usage.has_path |= stat(path.c_str(), &named) == 0 && named.st_ino == status.st_ino;
    return &usage;
  }

  void add_descriptor(pid_t pid, const fs::path& link) {
    Usage* const usage = use(pid, link);
    if (usage == nullptr) return;
    std::string skipped;
    int flags = 0;
    std::ifstream(text("/proc/{}/fdinfo/{}", pid, link.filename().native())) >> skipped >>
        skipped >> skipped >> std::oct >> flags;
    const bool appends = (flags & O_ACCMODE) == O_WRONLY && (flags & O_APPEND) != 0;
    usage->is_open = true;
    usage->is_appended_to |= appends;
    usage->is_written |= !appends && (flags & O_ACCMODE) != O_RDONLY;
  }

  void add_mapping(pid_t pid, const std::string& line) {
    std::uint64_t start = 0;
    std::uint64_t end = 0;
    std::uint64_t offset = 0;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> std::hex >> start >> dash >> end >> permissions >> offset;
    Usage* const usage = use(pid, text("/proc/{}/map_files/{:x}-{:x}", pid, start, end));
    if (usage == nullptr) return;
    usage->mapped.push_back({offset, end - start});
    usage->is_written |= permissions[1] == 'w' && permissions[3] == 's';
  }

  [[nodiscard]] bool is_temporary(const std::string& path) const {
    return std::ranges::any_of(temporary_folders_,
                               [&](const std::string& folder) { return path.starts_with(folder); });
  }

  void place(const Usage& usage) {
    const fs::path path = usage.path;
    const bool is_held =
        models_.contains(path) ? standalone_ : is_temporary(path) || is_vramps_library(path);
    if (path.parent_path() == state_) {
      hold(usage, HeldFile::Return::in_image);
    } else if (!usage.is_open && (!usage.has_path || (is_held && !usage.is_written))) {
      hold(usage, HeldFile::Return::in_memory);
    } else if (usage.has_path) {  // CRIU itself holds a deleted file that is open.
      place_at_path(usage, is_held);
    }
  }

  void place_at_path(const Usage& usage, bool is_held) {
    using enum HeldFile::Return;
    const fs::path path = usage.path;
    if (is_held) hold(usage, usage.is_written ? always : if_missing);
    // A log may have grown by the restore, or have been rotated away.
    if (!is_held && usage.is_appended_to) hold_empty(usage);
    if ((is_held && usage.is_written) || usage.is_appended_to) return;
    found_.dependencies.push_back(path);
    if (usage.is_written) found_.written.push_back(path);
    if (models_.contains(path)) found_.models.push_back(path);
  }

  void hold_empty(Usage usage) {
    usage.status.st_size = 0;
    hold(usage, HeldFile::Return::if_missing);
  }

  void hold(const Usage& usage, HeldFile::Return returns) {
    using enum HeldFile::Return;
    const auto bytes = static_cast<std::uint64_t>(usage.status.st_size);
    HeldFile file{usage.path, returns, "", ownership_of(usage.status), bytes, {{0, bytes}}};
    // CRIU would give all descriptors of such a file one position, so it opens the others itself.
    if (!usage.is_open || returns == in_image)
      file.criu_id = text("file[{:x}:{:x}]", usage.mount, usage.status.st_ino);
    if (returns == in_memory) file.parts = joined(usage.mapped, bytes);
    if (returns == if_missing || returns == always)
      folders_and_pipes_.insert(fs::path(usage.path).parent_path());
    found_.held.push_back({std::move(file), usage.source});
  }

  fs::path state_;
  bool standalone_;
  std::set<std::string> temporary_folders_{"/tmp/", "/var/tmp/", "/dev/shm/", "/run/"};
  std::set<fs::path> models_;
  std::set<fs::path> folders_and_pipes_;
  std::map<std::pair<std::uint64_t, ino_t>, Usage> usages_;
  TreeFiles found_;
};

}  // namespace

TreeFiles survey_files(std::span<const pid_t> pids, const fs::path& state, bool standalone,
                       const fs::path& parking_folder) {
  FileSurvey survey(state, standalone);
  survey.add_folder(parking_folder);
  for (const pid_t pid : pids) survey.add_process(pid);
  survey.take_links_to_models();
  return std::move(survey).finish();
}

}  // namespace vramp::detail
