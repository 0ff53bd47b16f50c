#include "saving/checksums.hpp"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {
namespace {

std::uint64_t checksum_of_part(const std::string& path, FilePart part) {
  const SourceFile file(path);
  std::vector<std::byte> buffer(std::min<std::uint64_t>(kMiB, part.bytes));
  std::uint64_t sum = 0;
  for (std::uint64_t at = part.offset, end = at + part.bytes; at < end; at += kMiB) {
    const auto block = std::span(buffer).first(std::min<std::uint64_t>(kMiB, end - at));
    file.read(block, at);
    sum += XXH3_64bits_withSeed(block.data(), block.size(), at);
  }
  return sum;
}

}  // namespace

std::vector<CheckedFile> check_files(std::span<const std::string> paths, const Deadline& deadline) {
  constexpr std::uint64_t kForOneThread = 64 * kMiB;
  std::vector<CheckedFile> files;
  std::vector<std::pair<std::size_t, FilePart>> parts;
  for (const std::string& path : paths) {
    const FileStamp stamp = SourceFile(path).stamp();
    for (std::uint64_t at = 0; at < stamp.bytes; at += kForOneThread)
      parts.push_back({files.size(), {at, std::min(kForOneThread, stamp.bytes - at)}});
    files.push_back({path, stamp});
  }

  std::atomic<std::size_t> next{0};
  const auto work = [&] {
    for (std::size_t i = next++; i < parts.size(); i = next++) {
      deadline.check("the files' checksums");
      CheckedFile& file = files[parts[i].first];
      std::atomic_ref(file.checksum) += checksum_of_part(file.path, parts[i].second);
    }
  };
  std::vector<std::future<void>> threads(PipelineOptions::for_this_process().workers);
  for (auto& thread : threads) thread = std::async(std::launch::async, work);
  for (auto& thread : threads) thread.get();

  for (const CheckedFile& file : files) {
    if (SourceFile(file.path).stamp() == file.stamp) continue;
    throw Error(Errc::file_changed, file.path,
                text("{} was written while it was being read", quote(file.path)));
  }
  return files;
}

}  // namespace vramp::detail
