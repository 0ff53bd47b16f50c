#include "suspend/locks.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/failure.hpp"
#include "base/resources.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "device/waiting.hpp"
#include "snapshot/parked_bytes.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

// A claim is a lock on as many bytes of the file as it claims of memory, at the start of a slot. So
// the kernel keeps the sum, and forgets a claim whose holder dies.
constexpr ByteRange kHostClaims{std::uint64_t{1} << 60U, std::uint64_t{1} << 54U};
constexpr std::uint64_t kHostClaimSlot = std::uint64_t{1} << 44U;

}  // namespace

FileLocks::FileLocks(const KeeperDirectory& directory)
    : file_(Descriptor::open(directory.lock_file(), O_RDWR | O_CREAT)) {}

void FileLocks::take_process(pid_t pid, const Deadline& deadline) {
  take(((own_pid_namespace() & UINT32_MAX) << 24U) + static_cast<std::uint64_t>(pid),
       text("another command on process {}", pid), deadline);
}

void FileLocks::take_gpu(const std::string& uuid, const Deadline& deadline) {
  take((XXH3_64bits(uuid.data(), uuid.size()) >> 3U) | (std::uint64_t{1} << 61U),
       text("another command on {}", uuid), deadline);
}

// Each claims before it counts the others, so of two that overlap, at least one sees the other.
void FileLocks::take_host(const HostClaim& claim, const Deadline& deadline) {
  const std::uint64_t bytes = std::min(claim.bytes, kHostClaimSlot);
  poll_until(
      [&] {
        const auto own =
            lock_in_vacant_slot(file_.get(), kHostClaims, kHostClaimSlot, bytes, "turns");
        if (!own) return false;
        const std::uint64_t others = count_locked_bytes(file_.get(), kHostClaims);
        if (others == 0 ||
            others + bytes + kHostHeadroom <= host_memory("/", std::to_string(claim.pid)).available)
          return true;
        try_lock_range(file_.get(), *own, ByteLock::none, "turns");
        return false;
      },
      "another suspension that is filling host memory", deadline);
}

void FileLocks::take_names() {
  take(0, "another command that names a process", Deadline::after(std::chrono::seconds(30)));
}

void FileLocks::take(std::uint64_t byte, std::string_view subject, const Deadline& deadline) {
  poll_until([&] { return try_lock_byte(file_.get(), byte, ByteLock::exclusive, "turns"); },
             subject, deadline);
}

std::optional<FileLocks> lock_gpus(const std::set<std::string>& uuids, const Deadline& deadline) {
  std::optional<FileLocks> locks;
  try {
    locks.emplace(KeeperDirectory::create(keeper_directory_setting()));
  } catch (const Error& error) {
    using std::errc;
    const std::error_code code = error.code();
    if (code != Errc::keeper_failure && code != errc::permission_denied &&
        code != errc::read_only_file_system && code != errc::no_such_file_or_directory &&
        code != errc::not_a_directory)
      throw;
    // The directory may have been usable when others took their locks.
    std::filesystem::path path;
    failure_of([&] { path = keeper_directory_setting() / KeeperDirectory::kLockFileName; });
    Descriptor file(open(path.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC));
    if (struct stat status{}; fstat(file.get(), &status) != 0 || status.st_uid != geteuid())
      return std::nullopt;
    locks.emplace(std::move(file));
  }
  for (const std::string& uuid : uuids) locks->take_gpu(uuid, deadline);
  return locks;
}

void StepLocks::hold(NeededLocks needed, const HostClaim& claim, const std::set<std::string>& gpus,
                     const Deadline& deadline) {
  if (!needed.host) host_.reset();
  if (!needed.gpus) gpus_.reset();
  if (needed.host && !host_ && claim.bytes > 0) {
    FileLocks host(KeeperDirectory::create(keeper_directory_setting()));
    host.take_host(claim, deadline);
    host_ = std::move(host);
  }
  if (needed.gpus && !gpus_) gpus_ = lock_gpus(gpus, deadline);
}

std::vector<Descriptor> StepLocks::descriptors() const {
  std::vector<Descriptor> copies;
  for (const auto* locks : {&host_, &gpus_}) {
    if (*locks) copies.push_back(duplicate((*locks)->descriptor().get(), "the locks"));
  }
  return copies;
}

}  // namespace vramp::detail
