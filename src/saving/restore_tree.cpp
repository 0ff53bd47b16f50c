#include "saving/restore_tree.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "base/child.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "saving/criu.hpp"
#include "saving/dumped_files.hpp"
#include "saving/head_start.hpp"
#include "saving/held_files.hpp"
#include "saving/image_folder.hpp"
#include "saving/process_ids.hpp"
#include "saving/restore_checks.hpp"
#include "saving/supervisor.hpp"
#include "suspend/roster.hpp"
#include "suspend/transaction.hpp"

namespace vramp::detail {
namespace {

void require_no_signal_to_end() {
  if (Supervisor::has_signal_to_end())
    throw Error(Errc::interrupted, "signal", "it was interrupted");
}

/// The disk reads the weights while CRIU works.
void read_ahead(std::vector<std::string> models) {
  start_thread("vramp-read", [models = std::move(models)] {
    for (const std::string& path : models) {
      failure_of([&] {
        constexpr std::uint64_t kStep = 2 * kMiB;  // The kernel cuts a longer request short.
        const SourceFile file(path);
        for (std::uint64_t at = 0; at < file.stamp().bytes; at += kStep)
          readahead(file.descriptor(), static_cast<off_t>(at), kStep);
      });
    }
  }).detach();
}

/// The steps of one restore, in their order.
class Restore {
 public:
  Restore(ImageFolder& image, Supervisor& supervisor, const RestoreTreeOptions& options,
          WorkerPolicy worker_policy)
      : image_(image),
        manifest_(image.manifest()),
        supervisor_(supervisor),
        options_(options),
        worker_policy_(worker_policy),
        name_(options.name.value_or(manifest_.name)) {}

  void run() {
    check();
    make_processes();
    try {
      let_run();
    } catch (...) {
      for (const pid_t pid : manifest_.pids) kill(pid, SIGKILL);
      waitpid(root(), nullptr, 0);
      throw;
    }
    const auto displaced = displaced_.commit();
    if (options_.when_restored)
      options_.when_restored({name_, root(), options_.asleep && has_context()});
    for (const auto& [path, newer] : displaced) {
      if (options_.when_displaced) options_.when_displaced(path, newer);
    }
  }

 private:
  [[nodiscard]] pid_t root() const { return manifest_.pids.at(0); }

  [[nodiscard]] bool has_context() const {
    return !std::ranges::all_of(manifest_.members, &SavedMember::only_uses_nvml);
  }

  void check() {
    require_criu();
    set_ids_aside(manifest_.thread_ids);
    if (manifest_.keeper_directory != keeper_directory_setting()) {
      throw Error(Errc::refused, "VRAMP_DIR",
                  text("it was saved with VRAMP_DIR={}", quote(manifest_.keeper_directory)),
                  "Set that variable to the same.");
    }
    require_free_name(directory_, name_, root());
    require_free_ports(manifest_.listeners);
    if (!manifest_.members.empty()) moves_ = match_gpus(manifest_.machine, read_gpu_inventory());
    for (SavedMember& member : manifest_.members) {
      for (BytesOnGpu& region : member.regions) region.uuid = after_moves(region.uuid, moves_);
      for (Footprint::OnGpu& gpu : member.footprint.gpus) gpu.uuid = after_moves(gpu.uuid, moves_);
    }
    steps_.ended("checking the machine");
    image_.verify();
    steps_.ended("verifying the image");
    files_ = replace_outside_files(image_.state(), manifest_.thread_ids);
    files_.merge(return_files(manifest_, image_.state(), displaced_));
    require_unchanged(manifest_.dependencies);
    // This throws if the `--to` folder has gone, since the program could then never sleep.
    existing_folder(manifest_.invocation.parking_folder);
    if (!options_.asleep) room_ = claim_room_for(manifest_.members);
    require_no_signal_to_end();
    steps_.ended("returning files and claiming room");
  }

  void make_processes() {
    read_ahead(manifest_.models);
    if (room_) head_start_.emplace(image_, moves_, *room_, worker_policy_);
    std::map<std::string, int> replacements;
    for (auto& [id, file] : files_) {
      file.keep_across_fork();
      replacements[id] = file.get();
    }
    for (std::size_t stream = 0; const std::uint64_t inode : manifest_.standard_pipes)
      replacements[text("pipe:[{}]", inode)] = supervisor_.tree_end(stream++);
    criu_restore(image_.state(), replacements, manifest_.monotonic_ns);
    files_.clear();
    steps_.ended("CRIU's restore");
  }

  void let_run() {
    enroll(ProcessHandle(root()), name_);
    supervisor_.adopt(root(), manifest_.invocation);
    for (const pid_t pid : manifest_.pids) kill(pid, SIGCONT);
    const ProcessFiles footprints(directory_.footprints());
    std::vector<GpuMove> moves;
    for (const auto& [from, to] : moves_) moves.push_back({from, to});
    for (const SavedMember& member : manifest_.members) {
      const Process process(member.pid);
      if (member.only_uses_nvml) {
        process.restore(moves);
        process.unlock();
      } else {
        footprints.save(process.handle(), member.footprint);
      }
    }
    if (!has_context()) return;
    Transaction transaction(root(), Deadline().or_when(Supervisor::has_signal_to_end));
    transaction.tell_agents({.step = Step::adopt, .name = name_, .moves = moves_});
    if (head_start_) head_start_->hand_over(transaction);
    room_.reset();
    steps_.ended("joining the rotation");
    if (options_.asleep) {
      transaction.tell_agents({Step::enable_auto_wake});
    } else {
      transaction.resume(std::chrono::seconds(30));
      steps_.ended("resuming");
    }
  }

  ImageFolder& image_;
  ImageManifest& manifest_;
  Supervisor& supervisor_;
  const RestoreTreeOptions& options_;
  WorkerPolicy worker_policy_;
  std::string name_;
  KeeperDirectory directory_ = KeeperDirectory::create(keeper_directory_setting());
  GpuMoves moves_;
  std::optional<RoomClaim> room_;
  std::optional<HeadStart> head_start_;
  std::map<std::string, Descriptor> files_;
  DisplacedFiles displaced_;
  StepLog steps_;
};

bool is_running(const ImageManifest& manifest) {
  bool is_same = false;
  failure_of([&] {
    is_same =
        Supervision::of(manifest.pids.at(0)).invocation.arguments == manifest.invocation.arguments;
  });
  return is_same;
}

[[noreturn]] void start_afresh(Invocation invocation, const std::string& name) {
  if (!name.empty()) {
    const auto position = static_cast<std::ptrdiff_t>(invocation.options_end);
    invocation.arguments.insert(invocation.arguments.begin() + position, "--name=" + name);
  }
  if (chdir(invocation.folder.c_str()) != 0) throw system_error(errno, "go to", invocation.folder);
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  execve(self.c_str(), argument_pointers(invocation.arguments).data(),
         argument_pointers(invocation.environment).data());
  throw system_error(errno, "run", self);
}

}  // namespace

void restore_tree(const std::filesystem::path& folder, const RestoreTreeOptions& options) {
  const WorkerPolicy worker_policy = worker_setting();  // A typo is no reason to start afresh.
  // Its threads run until the process ends.
  auto& supervisor = process_local<std::optional<Supervisor>>();
  {
    ImageFolder image = ImageFolder::for_restoring(folder);
    supervisor.emplace();
    try {
      Restore(image, *supervisor, options, worker_policy).run();
    } catch (const Error& error) {
      require_no_signal_to_end();  // A terminal's signal also reaches CRIU, which then fails.
      if (!options.before_starting_afresh || is_running(image.manifest())) throw;
      options.before_starting_afresh(error);
      supervisor->unblock_signals();
      start_afresh(image.manifest().invocation, options.name.value_or(image.manifest().name));
    }
  }
  supervisor->wait_and_exit();
}

}  // namespace vramp::detail
