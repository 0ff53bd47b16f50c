#include "bench/tools.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <future>

#include "base/system_error.hpp"

namespace vramp::detail {

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values.at(values.size() / 2) + values.at((values.size() - 1) / 2)) / 2;
}

void fill_random(std::span<std::byte> bytes, std::uint64_t seed) {
  // SplitMix64: the standard engines would take longer than the disk.
  for (std::size_t at = 0; at < bytes.size(); at += 8) {
    std::uint64_t word = ((seed << 32U) + (at / 8) + 1) * 0x9e3779b97f4a7c15U;
    word = (word ^ (word >> 30U)) * 0xbf58476d1ce4e5b9U;
    word = (word ^ (word >> 27U)) * 0x94d049bb133111ebU;
    word ^= word >> 31U;
    std::memcpy(&bytes[at], &word, std::min<std::size_t>(8, bytes.size() - at));
  }
}

void for_each_in_parallel(std::size_t items, std::size_t threads,
                          const std::function<void(std::size_t, std::size_t)>& work) {
  std::atomic<std::size_t> next{0};
  std::vector<std::future<void>> running;
  running.reserve(threads);
  for (std::size_t thread = 0; thread < threads; ++thread) {
    running.push_back(std::async(std::launch::async, [&, thread] {
      for (std::size_t item = next++; item < items; item = next++) work(item, thread);
    }));
  }
  for (auto& thread : running) thread.get();
}

ScratchFolder::ScratchFolder(const std::filesystem::path& parent) {
  std::string pattern = parent / "vramp-bench-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr)
    throw system_error(errno, "make a folder in", parent.native());
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace vramp::detail
