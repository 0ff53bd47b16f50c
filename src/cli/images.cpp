// vramp save and vramp restore.

#include <nlohmann/json.hpp>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/failure.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "bench/tools.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "saving/restore_tree.hpp"
#include "saving/save_tree.hpp"

namespace vramp::cli {
namespace {

using detail::text;

/// Returns in a child, which whatever ends this command only interrupts. So the program is never
/// left stopped, or off the GPU.
Deadline go_on_beyond_a_kill() {
  const pid_t command = getpid();
  const pid_t child = fork();
  if (child < 0) throw detail::system_error(errno, "start", "the save");
  if (child > 0) {
    int status = 1;
    detail::retry_on_signal([&] { return waitpid(child, &status, 0); });
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
  }
  setsid();
  std::signal(SIGPIPE, SIG_IGN);
  return until_interrupted().or_when([command] { return getppid() != command; });
}

}  // namespace

void save(const ProcessArguments& process, const ImageArguments& image, Format format) {
  const pid_t pid = pid_of(process.process);
  const detail::SaveTreeOptions options{image.keep_running, image.standalone,
                                        in_milliseconds(process.timeout_seconds),
                                        go_on_beyond_a_kill()};
  detail::SavedTree saved;
  const double seconds = detail::seconds_for([&] {
    saved = detail::while_trying(text("cannot save process {}", pid),
                                 [&] { return detail::save_tree(pid, image.folder, options); });
  });
  for (const std::string& path : saved.written_files) {
    complain(
        text("the program has {} open for writing. The image is refused once that file changes.",
             detail::quote(path)));
  }
  if (format == Format::json) {
    print_json({{"pid", pid},
                {"processes", saved.processes},
                {"bytes", saved.bytes},
                {"referred_bytes", saved.referred_bytes},
                {"seconds", seconds}});
  } else {
    print(text("{}: saved in {} ({}; it refers to {} of files)\n",
               detail::printable(process.process), human_seconds(seconds),
               detail::human_bytes(saved.bytes), detail::human_bytes(saved.referred_bytes)));
  }
}

void restore(const ImageArguments& image) {
  const std::string failure = text("cannot restore {}", detail::quote(image.folder));
  detail::RestoreTreeOptions options{image.name, image.asleep};
  options.when_restored = [&, start = Deadline::Clock::now()](const detail::RestoredTree& tree) {
    const std::chrono::duration<double> time = Deadline::Clock::now() - start;
    complain(text("restored {} as process {} in {}{}.",
                  detail::quote(tree.name.empty() ? image.folder : tree.name), tree.root,
                  human_seconds(time.count()), tree.is_asleep ? ", asleep" : ""));
  };
  options.when_displaced = [](const std::string& path, const std::string& newer) {
    complain(text("{} is back as it was at the save. Its newer contents are in {}.",
                  detail::quote(path), detail::quote(newer)));
  };
  if (image.or_start) {
    options.before_starting_afresh = [&](const std::exception& error) {
      complain(text("{}: {}. It is started afresh instead.", failure, detail::cause_of(error)));
    };
  }
  detail::while_trying(failure, [&] { detail::restore_tree(image.folder, options); });
}

}  // namespace vramp::cli
