#include "saving/save_tree.hpp"

#include <algorithm>
#include <future>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "device/checkpoint_driver.hpp"
#include "saving/amendments.hpp"
#include "saving/checksums.hpp"
#include "saving/criu.hpp"
#include "saving/dumped_files.hpp"
#include "saving/held_files.hpp"
#include "saving/image_folder.hpp"
#include "saving/process_ids.hpp"
#include "saving/supervisor.hpp"
#include "suspend/roster.hpp"
#include "suspend/transaction.hpp"

namespace vramp::detail {
namespace {

void refuse_members_outside(std::span<const Member> members, std::span<const pid_t> tree) {
  for (const Member& member : members) {
    if (std::ranges::find(tree, member.pid()) != tree.end()) continue;
    throw Error(
        Errc::refused, std::to_string(member.pid()),
        text("it shares GPU memory with process {}, which is not in its tree", member.pid()),
        "Start all of the group with one command.");
  }
}

/// Takes a tree's processes off the GPU and out of the driver, and back.
class DriverLeave {
 public:
  DriverLeave(const ProcessHandle& root, const SaveTreeOptions& options)
      : root_(root), options_(options) {}

  std::vector<SavedMember> leave(const std::filesystem::path& state) {
    std::vector<pid_t> pids = root_.descendants();
    pids.push_back(root_.pid());
    std::erase_if(pids, [](pid_t pid) {
      return !has_mapped(pid, "/libcuda.so") && !has_mapped(pid, "/libnvidia-ml.so");
    });
    std::vector<SavedMember> members;
    if (!pids.empty() && !cuda_family(root_.pid(), nullptr, options_.deadline).empty()) {
      // Only a save from the GPU puts all of its bytes in the image, and packs them.
      Transaction& transaction = transaction_.emplace(root_.pid(), options_.deadline);
      refuse_members_outside(transaction.members(), pids);
      transaction.resume(options_.timeout);
      transaction.end_operation();
      transaction.suspend({.timeout = options_.timeout, .to = state},
                          options_.standalone ? SavePurpose::standalone_image : SavePurpose::image);
      transaction.end_operation();
      transaction.tell_agents({.step = Step::detach, .folder = state});
      for (const Member& member : transaction.members()) {
        SavedMember& saved = members.emplace_back(
            SavedMember{member.pid(), false, transaction.checkpointed(member).footprint});
        if (member.agent() == nullptr) continue;
        saved.regions = member.agent()->regions;
        std::ranges::copy(member.agent()->detached, std::back_inserter(saved.regions));
      }
    }
    // NVML has the GPUs open too, and only the driver's checkpoint makes it let go.
    for (const pid_t pid : pids) {
      if (driver_process_state(pid) != static_cast<std::uint32_t>(ProcessState::running)) continue;
      if (has_cuda_context(pid))
        throw Error(Errc::refused, std::to_string(pid), text("process {} is starting CUDA", pid));
      const Process process(pid);
      process.lock(options_.timeout);
      users_of_nvml_.push_back(process);
      process.checkpoint();
      members.push_back({pid, true});
    }
    return members;
  }

  /// Undoes as much as leave() has done.
  void come_back() {
    for (const Process& process : std::exchange(users_of_nvml_, {})) {
      if (process.state() == ProcessState::checkpointed) process.restore();
      process.unlock();
    }
    if (!transaction_) return;
    transaction_->end_operation();
    transaction_->ignore_deadline();
    while_trying("it stays suspended until it is resumed",
                 [&] { transaction_->resume(options_.timeout); });
    transaction_.reset();
  }

 private:
  const ProcessHandle& root_;
  const SaveTreeOptions& options_;
  std::optional<Transaction> transaction_;
  std::vector<Process> users_of_nvml_;
};

std::string name_in_roster(pid_t pid) {
  for (const Enrolled& process :
       enrolled_processes(KeeperDirectory::create(keeper_directory_setting()))) {
    if (process.pid == pid) return process.name;
  }
  throw Error(Errc::refused, std::to_string(pid), "it was started with another VRAMP_DIR");
}

/// CRIU is never interrupted, since the processes would be left with its code in them.
void dump_while_writing(const ImageFolder& image, pid_t root,
                        const std::vector<std::string>& externals) {
  auto dumped = std::async(std::launch::async, criu_dump, root, image.state(), externals);
  while (dumped.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready)
    image.start_writing();
  dumped.get();
  image.start_writing();
}

/// Returns the dependencies that the tree has open for writing.
std::vector<std::string> dump_tree(ImageFolder& image, const StoppedTree& tree,
                                   const SaveTreeOptions& options, StepLog& steps) {
  ImageManifest& manifest = image.manifest();
  manifest.pids = tree.pids();
  manifest.thread_ids = thread_ids_of(tree.pids());
  const TreeFiles files = survey_files(tree.pids(), image.state(), options.standalone,
                                       manifest.invocation.parking_folder);
  manifest.models = files.models;
  manifest.held_folders = files.folders;
  manifest.listeners = listeners_among(files.sockets);
  auto dependencies = std::async(std::launch::async,
                                 [&] { return check_files(files.dependencies, options.deadline); });
  manifest.held_files = hold_files(files.held, image.state());

  std::vector<std::string> externals;
  for (const HeldFile& file : manifest.held_files) {
    if (!file.criu_id.empty()) externals.push_back(file.criu_id);
  }
  for (const std::uint64_t inode : files.unix_sockets.with_outside_peer)
    externals.push_back(text("unix[{}]", inode));
  options.deadline.check("the save");
  manifest.monotonic_ns = monotonic_clock_of(tree.pids().front());
  steps.ended("holding its files");
  dump_while_writing(image, tree.pids().front(), externals);
  steps.ended("CRIU's dump");
  require_restorable_sockets(image.state(), files.sockets);
  amend_dump(image.state(), tree.pids());
  manifest.dependencies = dependencies.get();
  steps.ended("waiting for its dependencies' checksums");
  return files.written;
}

std::uint64_t bytes_of_files(const std::vector<CheckedFile>& files) {
  std::uint64_t bytes = 0;
  for (const CheckedFile& file : files) bytes += file.stamp.bytes;
  return bytes;
}

}  // namespace

SavedTree save_tree(pid_t pid, const std::filesystem::path& folder,
                    const SaveTreeOptions& options) {
  const Supervision supervision = Supervision::of(pid);
  const ProcessHandle root(supervision.root);
  const std::string name = name_in_roster(root.pid());
  require_criu();
  ImageFolder image = ImageFolder::for_saving(folder, options.deadline);
  ImageManifest& manifest = image.manifest();
  manifest.name = name;
  manifest.invocation = supervision.invocation;
  manifest.standard_pipes = supervision.standard_pipes;
  manifest.keeper_directory = keeper_directory_setting();

  DriverLeave driver(root, options);
  std::vector<std::string> written_files;
  StepLog steps;
  const auto failure = failure_of([&] {
    manifest.members = driver.leave(image.state());
    if (!manifest.members.empty()) manifest.machine = read_gpu_inventory();
    steps.ended("leaving the GPU");
    StoppedTree tree(root, options.deadline);
    written_files = dump_tree(image, tree, options, steps);
    if (options.keep_running) return;
    image.commit(options.deadline);
    steps.ended("syncing the image");
    supervision.announce_saved();
    tree.end();
    steps.ended("ending the program");
  });
  if (failure || options.keep_running) {
    const auto stays_away = failure_of([&] { driver.come_back(); });
    if (failure && !stays_away) std::rethrow_exception(failure);
    if (!failure) image.commit(options.deadline);
    if (stays_away) {
      while_trying(failure ? "there is no new image" : "the image is whole",
                   [&] { std::rethrow_exception(stays_away); });
    }
  }
  return {manifest.pids.size(), bytes_of_files(manifest.contents),
          bytes_of_files(manifest.dependencies), written_files};
}

}  // namespace vramp::detail
