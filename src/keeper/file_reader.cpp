#include "keeper/file_reader.hpp"

#include <stdexcept>

#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

/// The pipeline has one space of offsets, in which the files stand this far apart.
constexpr std::uint64_t kFileStride = std::uint64_t{1} << 48U;

}  // namespace

void FileReader::fill(std::span<std::byte> memory, std::span<const WorkerCopy> copies) {
  std::vector<CopyRange> ranges;
  ranges.reserve(copies.size());
  for (const WorkerCopy& copy : copies) {
    ranges.push_back(
        {memory.subspan(copy.target, copy.bytes), (copy.source * kFileStride) + copy.offset});
  }
  pipeline_.copy(Direction::upload, *this, ranges);
}

void FileReader::get(std::uint64_t offset, std::span<std::byte> target) {
  const std::uint64_t file = offset / kFileStride;
  if (file >= files_.size() ||
      read_at(files_[file].get(), target, offset % kFileStride, "a source") != target.size())
    throw Error(Errc::invalid_argument, "source", "a copy passes the end of its source");
}

void FileReader::put(std::uint64_t /*offset*/, std::span<const std::byte> /*source*/) {
  throw std::logic_error("the worker writes to no file");
}

}  // namespace vramp::detail
