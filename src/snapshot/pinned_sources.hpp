#pragma once

#include <condition_variable>
#include <list>
#include <memory>

#include "base/mutex.hpp"
#include "snapshot/worker_protocol.hpp"
#include "transfer/pinned_file.hpp"

namespace vramp::detail {

/// The sources that the worker's clients have offered, and the limit on pinning them: half of the
/// host memory that would be available without the copies among them. The kernel counts a pinned
/// page cache as available, though it cannot reclaim it. Thread-safe.
class PinnedSources {
 public:
  struct Source;

  /// The source is forgotten once no client holds the result.
  std::shared_ptr<Source> add(const OfferedSource& offered, Descriptor file);

  /// Null unless it is pinned. The pages stay pinned for as long as the result is held.
  std::shared_ptr<const PinnedFile> pinned(const Source& source);

  /// Returns once add() has been called since the last return.
  void await_offer();

  /// Pins one source that has been offered since it was last tried, if the limit allows and a
  /// model's file is in the page cache. False if there was none to try. One thread at a time.
  bool pin_next(Device& device, std::uint64_t available);

  /// Unpins sources, the newest first, until the limit holds. Returns the bytes that stay pinned.
  std::uint64_t keep_to_the_limit(std::uint64_t available);

 private:
  std::vector<std::shared_ptr<Source>> live_sources() REQUIRES(mutex_);
  bool is_within_limit(std::uint64_t available, const Source* more) REQUIRES(mutex_);

  Mutex mutex_;
  std::condition_variable offered_;
  bool has_news_ GUARDED_BY(mutex_) = false;
  std::list<std::weak_ptr<Source>> sources_ GUARDED_BY(mutex_);
};

}  // namespace vramp::detail
