#include "suspend/launch.hpp"

#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstdlib>

#include "base/child.hpp"
#include "base/detached.hpp"
#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "device/memory_cap.hpp"
#include "protocol/room.hpp"
#include "suspend/roster.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kSpecialToLoader = " :$";  // LD_PRELOAD has no way to escape them.

std::string preloadable_path(std::string library) {
  if (library.find_first_of(kSpecialToLoader) == std::string::npos) return library;
  std::string link = KeeperDirectory::create(keeper_directory_setting()).path() /
                     text("preload-{:016x}.so", XXH3_64bits(library.data(), library.size()));
  if (link.find_first_of(kSpecialToLoader) != std::string::npos) {
    throw Error(Errc::invalid_argument, library,
                text("{} cannot be preloaded, since its path has a space, a colon or a dollar sign",
                     quote(library)),
                "Set VRAMP_DIR to a directory whose path has none.");
  }
  if (symlink(library.c_str(), link.c_str()) != 0 && errno != EEXIST)
    throw system_error(errno, "make the link", link);
  return link;
}

void set_variable(const char* name, const std::string& value) {
  if (setenv(name, value.c_str(), 1) != 0) throw system_error(errno, "set", name);
}

/// Last, so that a library which has to be first, as a sanitizer's does, still is.
void add_to_preloaded(const std::filesystem::path& path) {
  const std::string library = preloadable_path(path);
  const auto others = environment("LD_PRELOAD");
  if (!others || others->find(library) == std::string::npos)
    set_variable("LD_PRELOAD", others ? *others + ':' + library : library);
}

std::filesystem::path installed(const char* name, std::string_view advice) {
  auto library = keeper_program().parent_path() / name;
  if (access(library.c_str(), R_OK) == 0) return library;
  throw Error(Errc::not_found, library, text("{} is missing", quote(library.native())), advice);
}

/// "python serve.py".
std::string title_of(const std::vector<std::string>& command) {
  std::string title;
  for (const std::string& word : command) {
    title += (title.empty() ? "" : " ") + std::filesystem::path(word).filename().native();
    if (title.size() > 40) return title.substr(0, 40);
  }
  return title;
}

RunSettings::Cap cap_for(const LaunchOptions& options, std::uint64_t tree) {
  if (options.memory && *options.memory <= kContextCharge) {
    throw Error(Errc::invalid_argument, "--memory",
                text("--memory {} leaves no room beside a CUDA context, which counts as {}",
                     human_bytes(*options.memory), human_bytes(kContextCharge)));
  }
  const RunSettings::Cap cap =
      options.memory
          ? RunSettings::Cap{round_down(std::min<std::uint64_t>(*options.memory, kLargestSize),
                                        kMiB),
                             tree}
          : RunSettings::from_environment().cap;
  if (cap.bytes > 0 && options.need > cap.bytes) {
    throw Error(Errc::invalid_argument, "--need",
                text("--need {} is more than the {} that --memory allows",
                     human_bytes(options.need), human_bytes(cap.bytes)));
  }
  return cap;
}

/// Its connection stays open in the program.
RoomClaim reserve_room(const RunSettings& settings, std::uint64_t bytes) {
  const std::string uuid = Device::open("cuda").uuid();
  const auto needed = static_cast<std::int64_t>(std::min<std::uint64_t>(bytes, kLargestSize));
  RoomClaim claim({.tree = settings.tree,
                   .name = settings.name,
                   .role = Role::reservation,
                   .idle_limit_ms = settings.idle_ms,
                   .want = {.bytes = {{uuid, needed}}},
                   .priority = settings.priority,
                   .is_preemptible = true},
                  StartKeeper::always, {});
  claim.require_granted();
  fcntl(claim.socket().get(), F_SETFD, 0);
  return claim;
}

}  // namespace

std::filesystem::path preload_library() {
  return installed("libvramp-preload.so",
                   "It is built only for x86-64. There, install vramp again.");
}

std::filesystem::path cufile_drop_in() {
  return installed("cufile/libcufile.so.0", "Install vramp again.");
}

void become_program(const LaunchOptions& options) {
  add_to_preloaded(preload_library());
  if (options.cufile) {
    add_to_preloaded(cufile_drop_in());
    // KvikIO would otherwise pass cuFile by wherever NVIDIA's could not work.
    if (!environment("KVIKIO_COMPAT_MODE")) set_variable("KVIKIO_COMPAT_MODE", "OFF");
  }
  if (options.legacy_ipc) set_variable("VRAMP_LEGACY_IPC", "1");
  if (options.trust_files) set_variable("VRAMP_TRUST_FILES", "1");
  if (environment("VRAMP_DIR")) set_variable("VRAMP_DIR", keeper_directory_setting());
  enroll(ProcessHandle(getpid()), options.name);
  RunSettings settings = options.rotation;
  settings.tree = unpredictable_number();
  settings.name = options.name.empty() ? title_of(options.command) : options.name;
  settings.cap = cap_for(options, settings.tree);
  settings.put_in_environment();
  const auto room =
      options.need > 0 ? std::optional(reserve_room(settings, options.need)) : std::nullopt;
  const std::string& program = options.command.at(0);
  execvp(program.c_str(), argument_pointers(options.command).data());
  throw system_error(errno, "run", program);
}

}  // namespace vramp::detail
