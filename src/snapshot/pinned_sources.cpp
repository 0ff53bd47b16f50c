#include "snapshot/pinned_sources.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "base/sizes.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

bool is_in_page_cache(const Descriptor& file, std::uint64_t bytes) {
  constexpr std::uint64_t kSampled = 256 * kMiB;
  const SourceFile source("a model's file", duplicate(file.get(), "a model's file"));
  for (std::uint64_t at = 0; at < bytes; at += kSampled) {
    if (!source.is_cached(at, std::min<std::uint64_t>(kSampled, bytes - at))) return false;
  }
  return true;
}

}  // namespace

// All but the first two are guarded by the mutex of the PinnedSources.
struct PinnedSources::Source {
  OfferedSource offered;
  Descriptor file;
  bool is_due = true;
  std::shared_ptr<const PinnedFile> pinned{};
};

std::vector<std::shared_ptr<PinnedSources::Source>> PinnedSources::live_sources() {
  std::vector<std::shared_ptr<Source>> live;
  sources_.remove_if([](const auto& source) { return source.expired(); });
  for (const auto& source : sources_) {
    if (auto held = source.lock()) live.push_back(std::move(held));
  }
  return live;
}

std::shared_ptr<PinnedSources::Source> PinnedSources::add(const OfferedSource& offered,
                                                          Descriptor file) {
  const MutexLock lock(mutex_);
  has_news_ = true;
  offered_.notify_one();
  for (const auto& source : live_sources()) {
    if (source->offered != offered) continue;
    source->is_due = true;
    return source;
  }
  auto source = std::make_shared<Source>(Source{offered, std::move(file)});
  sources_.emplace_back(source);
  return source;
}

std::shared_ptr<const PinnedFile> PinnedSources::pinned(const Source& source) {
  const MutexLock lock(mutex_);
  return source.pinned;
}

void PinnedSources::await_offer() {
  MutexLock lock(mutex_);
  offered_.wait(lock, [&]() REQUIRES(mutex_) { return has_news_; });
  has_news_ = false;
}

bool PinnedSources::is_within_limit(std::uint64_t available, const Source* more) {
  std::uint64_t pinned = 0;
  for (const auto& source : live_sources()) {
    if (!source->pinned && source.get() != more) continue;
    pinned += source->offered.stamp.bytes;
    if (source->offered.is_copy) available += source->offered.stamp.bytes;
  }
  return pinned <= available / 2;
}

bool PinnedSources::pin_next(Device& device, std::uint64_t available) {
  MutexLock lock(mutex_);
  std::shared_ptr<Source> next;
  for (const auto& source : live_sources()) {
    if (!next && std::exchange(source->is_due, false) && !source->pinned) next = source;
  }
  if (!next) return false;
  if (!is_within_limit(available, next.get())) return true;
  lock.unlock();
  try {
    const std::uint64_t bytes = next->offered.stamp.bytes;
    if (!next->offered.is_copy && !is_in_page_cache(next->file, bytes)) return true;
    auto pinned = std::make_shared<PinnedFile>(device, next->file.get(), ByteRange{0, bytes});
    lock.lock();
    next->pinned = std::move(pinned);
    lock.unlock();
  } catch (const Error& error) {
    log(text("a source is not pinned: {}", error.what()));
  }
  return true;
}

std::uint64_t PinnedSources::keep_to_the_limit(std::uint64_t available) {
  std::vector<std::shared_ptr<const PinnedFile>> given_up;  // Unpinned after the mutex is free.
  const MutexLock lock(mutex_);
  const std::vector<std::shared_ptr<Source>> live = live_sources();
  std::uint64_t bytes = 0;
  for (auto source = live.rbegin(); source != live.rend(); ++source) {
    if (!is_within_limit(available, nullptr)) given_up.push_back(std::move((*source)->pinned));
    bytes += (*source)->pinned ? (*source)->offered.stamp.bytes : 0;
  }
  return bytes;
}

}  // namespace vramp::detail
