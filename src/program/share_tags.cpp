#include "program/share_tags.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kEmptiedLabel = "vramp-exported-memory";

}  // namespace

void tag_descriptor(int fd, ShareKey key) {
  try_lock_range(fd, {key.exporter, key.serial + 1}, ByteLock::shared, "exported memory");
}

// A lock reads "lock: 1: OFDLCK ADVISORY READ -1 00:01:2049 FIRST LAST".
std::optional<ShareKey> tag_of_descriptor(int fd) {
  std::ifstream description(text("/proc/thread-self/fdinfo/{}", fd));
  for (std::string line; std::getline(description, line);) {
    if (!line.starts_with("lock:") || line.find("OFDLCK") == std::string::npos) continue;
    std::istringstream fields(line);
    std::string skipped;
    for (int field = 0; field < 7; ++field) fields >> skipped;
    std::uint64_t first = 0;
    std::uint64_t last = 0;
    if (fields >> first >> last) return ShareKey{first, last - first};
  }
  return std::nullopt;
}

void empty_tagged_descriptors() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/thread-self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    const auto key = tag_of_descriptor(fd);
    std::error_code closed;
    if (!key || !Share::find(*key) ||
        std::filesystem::read_symlink(entry, closed).native().find(kEmptiedLabel) !=
            std::string::npos)
      continue;
    const Descriptor empty = create_memory_file(kEmptiedLabel, 0);
    tag_descriptor(empty.get(), *key);
    // The program's threads still run, and one may have closed it since.
    const int flags = fcntl(fd, F_GETFD);
    if (flags < 0 || tag_of_descriptor(fd) != key) continue;
    if (dup3(empty.get(), fd, (flags & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0) < 0)
      throw system_error(errno, "close", "exported memory");
  }
}

}  // namespace vramp::detail
