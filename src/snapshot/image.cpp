#include "snapshot/image.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "device/account.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/error.hpp"

// Each transfer has a pipeline of its own, so that a program which never asked for vramp is left
// with no threads and no pinned memory.

namespace vramp::detail {
namespace {

/// It asks for each one's key only once.
void sort_mappings(std::vector<Mapping>& mappings,
                   const std::function<double(const Mapping&)>& key_of) {
  std::map<const std::byte*, double> keys;
  for (const Mapping& mapping : mappings) keys[mapping.addresses.data()] = key_of(mapping);
  std::ranges::stable_sort(mappings, {},
                           [&](const Mapping& one) { return keys.at(one.addresses.data()); });
}

}  // namespace

void Image::refresh(std::span<const Mapping> mappings) {
  const auto chunks = chunks_of(mappings);
  std::vector<Snapshot::Range> ranges;
  ranges.reserve(chunks.size());
  for (const std::span<std::byte> chunk : chunks) ranges.push_back({chunk});
  try {
    const std::vector<Fingerprint> prints = fingerprint_chunks(gpu_, chunks, fingerprint_key_);
    for (std::size_t i = 0; i < ranges.size(); ++i) ranges[i].fingerprint = prints[i];
  } catch (const Error& error) {
    log(text("every chunk is copied, since none has a fingerprint: {}", error.what()));
  }
  snapshot_.refresh(ranges, purpose_);
}

std::vector<Packing> Image::measure(std::span<std::byte* const> chunks) {
  if (!compresses_) return std::vector<Packing>(chunks.size());
  try {
    return Codec(gpu_).measure(chunks);
  } catch (const Error& error) {
    log(text("no chunk is packed: {}", error.what()));
    return std::vector<Packing>(chunks.size());
  }
}

// A mapping leaves whole, so it counts with the mean of its chunks' costs.
double Image::cost_of(const Mapping& mapping) const {
  const auto chunks = chunks_of({&mapping, 1});
  double sum = 0;
  for (const auto chunk : chunks) sum += static_cast<int>(snapshot_.cost_of(chunk));
  return chunks.empty() ? 0 : sum / static_cast<double>(chunks.size());
}

std::uint64_t Image::select(std::vector<Mapping> mappings, std::optional<std::uint64_t> bytes,
                            const Deadline& deadline, SavePurpose purpose) {
  purpose_ = purpose;
  if (!is_refreshed_) refresh(mappings);
  is_refreshed_ = true;
  std::set<const std::byte*> gone;
  for (const Mapping& mapping : saved_) gone.insert(mapping.addresses.data());
  std::erase_if(mappings, [&](const Mapping& one) {
    return gone.contains(one.addresses.data()) || (bytes && one.shared);
  });
  sort_mappings(mappings, [&](const Mapping& mapping) { return cost_of(mapping); });
  chosen_.clear();
  for (std::uint64_t sum = 0; Mapping& mapping : mappings) {
    if (bytes && sum >= *bytes) break;
    sum += chosen_.emplace_back(std::move(mapping)).private_bytes();
  }
  saved_.reserve(saved_.size() + chosen_.size());
  return snapshot_.survey(
      chunks_of(chosen_),
      [&](HostBytes& files, std::span<const CopyRange> candidates) {
        Pipeline(gpu_, PipelineOptions::for_this_process())
            .copy(Direction::download, files, candidates, {.deadline = deadline});
      },
      [&](std::span<std::byte* const> chunks) { return measure(chunks); });
}

std::uint64_t Image::save(const Destination& destination, const Deadline& deadline) {
  const auto chunks = chunks_of(chosen_);
  const std::vector<CopyRange> downloads = snapshot_.plan_save(chunks, place_for(destination));
  if (!downloads.empty()) {
    Pipeline(gpu_, PipelineOptions::for_this_process())
        .copy(Direction::download, snapshot_, downloads, {.deadline = deadline});
  }
  snapshot_.commit(chunks);
  std::ranges::move(std::exchange(chosen_, {}), std::back_inserter(saved_));
  return bytes_in(downloads);
}

std::uint64_t Image::save_and_evacuate(const Destination& destination,
                                       const std::function<void()>& freed) {
  constexpr std::size_t kParts = 32;
  const auto all = chunks_of(chosen_);
  const CopyPlace place = place_for(destination);
  const std::uint64_t copied = bytes_in(snapshot_.plan_save(all, place));  // It takes the room.
  // What needs the least copying goes first, so that another process can fill its room meanwhile.
  sort_mappings(chosen_, [&](const Mapping& mapping) {
    return static_cast<double>(bytes_in(snapshot_.plan_save(chunks_of({&mapping, 1}), place)));
  });
  std::optional<Pipeline> pipeline;
  for (; !chosen_.empty(); freed()) {
    auto last = chosen_.begin();
    for (std::uint64_t bytes = 0;
         last != chosen_.end() && bytes <= all.size() * gpu_.backend().granularity() / kParts;
         ++last)
      bytes += last->private_bytes();
    const auto chunks = chunks_of({chosen_.begin(), last});
    if (const auto downloads = snapshot_.plan_save(chunks, place); !downloads.empty()) {
      if (!pipeline) pipeline.emplace(gpu_, PipelineOptions::for_this_process());
      pipeline->copy(Direction::download, snapshot_, downloads);
    }
    snapshot_.commit(chunks);
    for (Mapping& mapping : std::span(chosen_.begin(), last))
      saved_.emplace_back(std::move(mapping)).evacuate();
    chosen_.erase(chosen_.begin(), last);
  }
  return copied;
}

std::uint64_t Image::saved_bytes() const noexcept {
  std::uint64_t bytes = 0;
  for (const Mapping& mapping : saved_) bytes += mapping.private_bytes();
  return bytes;
}

void Image::finish() noexcept {
  cancel_waking();
  chosen_.clear();
  saved_.clear();
  is_refreshed_ = false;
  snapshot_.close_files();
}

void Image::evacuate() noexcept {
  for (const Mapping& mapping : saved_) mapping.evacuate();
}

// With less than this to pin, the worker would gain a few milliseconds for a context's memory.
bool Image::is_worth_a_worker(std::uint64_t bytes) const {
  return account() != nullptr && worker_policy_ != WorkerPolicy::off &&
         bytes >= (worker_policy_ == WorkerPolicy::on ? 1 : kGiB);
}

CopyPlace Image::place_for(const Destination& destination) const {
  std::uint64_t bytes = saved_bytes();
  for (const Mapping& mapping : chosen_) bytes += mapping.private_bytes();
  return {destination.folder, destination.keeps_copy && is_worth_a_worker(bytes),
          purpose_ != SavePurpose::parking};
}

void Image::offer_to_worker() {
  if (!is_worth_a_worker(saved_bytes())) {
    worker_.disconnect();
    return;
  }
  std::map<const SharedSource*, std::uint64_t> parked;
  for (const CopyRange& upload : snapshot_.plan_restore(chunks_of(saved_)).uploads) {
    if (const SharedSource* source = snapshot_.locate(upload.offset).source)
      parked[source] += upload.device.size();
  }
  // A source is pinned whole, so it is left out if little of it is needed.
  std::erase_if(parked, [](const auto& one) { return one.second < one.first->stamp.bytes / 8; });
  std::vector<const SharedSource*> sources;
  std::uint64_t bytes = 0;
  for (const auto& [source, needed] : parked) {
    sources.push_back(source);
    bytes += needed;
  }
  std::ranges::sort(sources, std::greater(), [&](const auto* one) { return parked.at(one); });
  if (is_worth_a_worker(bytes)) {
    worker_.offer(gpu_.uuid(), sources);
  } else {
    worker_.disconnect();
  }
}

void Image::leave_worker() noexcept {
  cancel_waking();
  worker_.disconnect();
}

void Image::drop_copy() noexcept {
  snapshot_.drop_copy();
  if (worker_.has_offered_a_copy()) leave_worker();
}

void Image::begin_waking(std::uint64_t leave_free) {
  if (!waking_) waking_ = std::make_unique<Waking>(gpu_, saved_, snapshot_, worker_, leave_free);
}

WakePlan Image::plan_wake() {
  if (!is_worth_a_worker(bytes_in(snapshot_.plan_restore(chunks_of(saved_)).uploads))) return {};
  return Waking::plan(gpu_, saved_, snapshot_);
}

void Image::take_filled(std::vector<Descriptor> filled) {
  cancel_waking();
  waking_ = std::make_unique<Waking>(gpu_, saved_, snapshot_, worker_, std::move(filled));
}

std::uint64_t Image::wake() {
  if (saved_.empty()) return 0;
  std::uint64_t copied = 0;
  begin_waking(0);
  const auto failure = failure_of([&] { copied = waking_->finish(fingerprint_key_); });
  cancel_waking();
  if (failure) std::rethrow_exception(failure);
  return copied;
}

}  // namespace vramp::detail
