#include "process/turns.hpp"

#include <fcntl.h>
#include <xxhash.h>

#include <thread>

#include "base/resources.hpp"
#include "base/text.hpp"

namespace vramp::detail {

Turns::Turns(const KeeperDirectory& directory)
    : file_(Descriptor::open(directory.turns(), O_RDWR | O_CREAT)) {}

void Turns::take_process(pid_t pid, const Deadline& deadline) {
  take(((own_pid_namespace() & UINT32_MAX) << 24U) + static_cast<std::uint64_t>(pid),
       text("another command on process {}", pid), deadline);
}

void Turns::take_gpu(const std::string& uuid, const Deadline& deadline) {
  take((XXH3_64bits(uuid.data(), uuid.size()) >> 3U) | (std::uint64_t{1} << 61U),
       text("another command on {}", uuid), deadline);
}

void Turns::take_host(const Deadline& deadline) {
  take(std::uint64_t{1} << 60U, "another command that is filling host memory", deadline);
}

void Turns::take_names() {
  take(0, "another command that names a process", Deadline::after(std::chrono::seconds(30)));
}

void Turns::take(std::uint64_t byte, std::string_view subject, const Deadline& deadline) {
  while (!try_lock_byte(file_.get(), byte, ByteLock::exclusive, "turns")) {
    deadline.check(subject);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace vramp::detail
