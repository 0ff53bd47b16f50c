#include "snapshot/rescue.hpp"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>

#include <utility>

#include "base/failure.hpp"
#include "base/system_error.hpp"
#include "snapshot/parked_bytes.hpp"

namespace vramp::detail {
namespace {

/// Empty unless the file system can share the file's blocks with a copy, which takes no time.
Descriptor reflink_of(const Descriptor& file, const std::filesystem::path& folder) {
  Descriptor copy(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  return copy && ioctl(copy.get(), FICLONE, file.get()) == 0 ? std::move(copy) : Descriptor();
}

/// A copy without a name, in `folder`, or in memory if that is empty. Throws Error.
Descriptor full_copy_of(const Descriptor& file, const std::string& folder) {
  const std::uint64_t bytes = file_size(file.get(), folder);
  Descriptor copy = folder.empty() ? create_memory_file("vramp-rescue", bytes)
                                   : Descriptor::open(folder, O_TMPFILE | O_RDWR);
  require_room_in_file(copy, bytes, folder);
  for (off_t done = 0; std::cmp_less(done, bytes);) {
    if (sendfile(copy.get(), file.get(), &done, bytes - static_cast<std::uint64_t>(done)) <= 0)
      throw system_error(errno, "write to", folder);
  }
  return copy;
}

}  // namespace

Descriptor rescue_copy_of(const Descriptor& file, const std::filesystem::path& folder,
                          const std::vector<std::string>& places) {
  Descriptor copy = reflink_of(file, folder);
  for (const std::string& place : places) {
    if (!copy) failure_of([&] { copy = full_copy_of(file, place); });
  }
  return copy;
}

}  // namespace vramp::detail
