#include "transfer/pinned_file.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "device/host/host_backend.hpp"

namespace vramp::detail {
namespace {

/// Pinning holds up the process's other calls of the driver, so it is done in steps of this size.
/// One copy may not span two of them.
constexpr std::size_t kPinningStep = 256 * kMiB;

}  // namespace

PinnedFile::PinnedFile(Device& device, int fd, ByteRange range)
    : device_(device),
      start_(round_down(range.start, kHugePage)),
      bytes_(range.start + range.size - start_),
      mapping_(map_huge_aligned(round_up(bytes_, kHugePage), PROT_NONE)) {
  try {
    if (mmap(mapping_.data(), bytes_, PROT_READ, MAP_SHARED | MAP_FIXED, fd,
             static_cast<off_t>(start_)) == MAP_FAILED)
      throw system_error(errno, "map", "a source");
    for (; pinned_ < bytes_; pinned_ += kPinningStep) {
      const std::size_t step = std::min(kPinningStep, round_up(bytes_, 4 * kKiB) - pinned_);
      device.backend().pin(mapping_.subspan(pinned_, step), Access::read);
    }
  } catch (...) {
    release();
    throw;
  }
}

PinnedFile::~PinnedFile() { release(); }

void PinnedFile::release() noexcept {
  for (std::size_t at = 0; at < pinned_; at += kPinningStep)
    device_.backend().unpin(mapping_.subspan(at, 1));
  munmap(mapping_.data(), mapping_.size());
}

std::vector<OneCopy> PinnedFile::copies_to(std::span<std::byte> target,
                                           std::uint64_t offset) const {
  offset -= start_;
  if (offset > bytes_ || target.size() > bytes_ - offset)
    throw Error(Errc::invalid_argument, "source", "a copy passes the end of its source");
  std::vector<OneCopy> copies;
  while (!target.empty()) {
    const std::size_t count = std::min(target.size(), kPinningStep - (offset % kPinningStep));
    copies.push_back({target.data(), &mapping_[offset], count});
    target = target.subspan(count);
    offset += count;
  }
  return copies;
}

}  // namespace vramp::detail
