#include "transfer/strided_bytes.hpp"

#include <algorithm>
#include <cstring>

#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

/// Reading past a gap smaller than this is cheaper than another system call.
constexpr std::uint64_t kGapWorthACall = 256;
constexpr std::uint64_t kLargestCover = 64 * kKiB;

}  // namespace

std::uint64_t StridedBytes::locate(std::uint64_t offset) const {
  std::uint64_t place = runs_.offset + (offset % runs_.run_bytes);
  std::uint64_t run = offset / runs_.run_bytes;
  for (const Runs::Axis& axis : runs_.axes) {
    place += run % axis.count * axis.stride;
    run /= axis.count;
  }
  return place;
}

void StridedBytes::get(std::uint64_t offset, std::span<std::byte> target) {
  struct Piece {
    std::uint64_t place;
    std::size_t bytes;
  };
  std::vector<Piece> close_together;
  std::vector<std::byte> cover;
  for (std::size_t done = 0; done < target.size();) {
    close_together.clear();
    std::uint64_t end = 0;
    for (std::size_t next = done; next < target.size(); next += close_together.back().bytes) {
      const Piece piece{
          locate(offset + next),
          std::min(target.size() - next, runs_.run_bytes - ((offset + next) % runs_.run_bytes))};
      if (!close_together.empty() &&
          (piece.place - end >= kGapWorthACall ||
           piece.place + piece.bytes - close_together.front().place > kLargestCover))
        break;
      close_together.push_back(piece);
      end = piece.place + piece.bytes;
    }

    const Piece first = close_together.front();
    if (close_together.size() == 1) {
      file_.read(target.subspan(done, first.bytes), first.place);
      done += first.bytes;
      continue;
    }
    cover.resize(end - first.place);
    file_.read(cover, first.place);
    for (const Piece& piece : close_together) {
      std::memcpy(&target[done], &cover[piece.place - first.place], piece.bytes);
      done += piece.bytes;
    }
  }
}

void StridedBytes::put(std::uint64_t /*offset*/, std::span<const std::byte> /*source*/) {
  throw Error(Errc::invalid_argument, file_.path(), "a slice of a file can only be read");
}

}  // namespace vramp::detail
