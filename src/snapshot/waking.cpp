#include "snapshot/waking.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "base/resources.hpp"
#include "base/text.hpp"
#include "snapshot/remapping.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

/// Each piece that the worker hands over costs a descriptor for as long as it is mapped.
std::size_t most_handed_pieces() {
  constexpr std::uint64_t kMost = 250;  // One packet can carry them all.
  return std::min(kMost, descriptor_allowance() / 3);
}

/// In the order in which the mappings first need them.
std::vector<const SharedSource*> sources_of(std::span<const Mapping> mappings,
                                            const Snapshot& snapshot) {
  std::vector<const SharedSource*> sources;
  for (const CopyRange& upload : snapshot.plan_restore(chunks_of(mappings)).uploads) {
    const SharedSource* const source = snapshot.locate(upload.offset).source;
    if (source != nullptr && sources.size() < WorkerRequest::kMostSources &&
        std::ranges::find(sources, source) == sources.end())
      sources.push_back(source);
  }
  return sources;
}

Waking::Sources numbered(std::span<const SharedSource* const> sources) {
  Waking::Sources numbers;
  for (const SharedSource* source : sources) numbers.emplace_back(source->stamp, numbers.size());
  return numbers;
}

}  // namespace

// A program's own virtual memory has properties of its choice, so only it can make that again.
Waking::Share Waking::share_of(const Mapping& mapping, const Sources& sources) const {
  Share share{{mapping.addresses.size(), {}}, 0, {}};
  if (sources.empty() || mapping.foreign) return share;
  const auto chunks = chunks_of({&mapping, 1});
  if (!std::ranges::all_of(chunks, [&](auto chunk) { return snapshot_.has_fingerprint(chunk); }))
    return share;
  std::vector<WorkerCopy>& copies = share.piece.copies;
  for (const CopyRange& upload : snapshot_.plan_restore(chunks).uploads) {
    const SourcePlace place = snapshot_.locate(upload.offset);
    if (place.source == nullptr) continue;
    const auto source =
        std::ranges::find(sources, place.source->stamp, &Sources::value_type::first);
    if (source == sources.end()) continue;
    const WorkerCopy copy{
        source->second, place.offset,
        static_cast<std::uint64_t>(upload.device.data() - mapping.addresses.data()),
        upload.device.size()};
    if (WorkerCopy* const last = copies.empty() ? nullptr : &copies.back();
        last != nullptr && last->source == copy.source &&
        last->offset + last->bytes == copy.offset && last->target + last->bytes == copy.target) {
      last->bytes += copy.bytes;
    } else if (copies.size() < WorkerRequest::kMostCopies) {
      copies.push_back(copy);
    } else {
      break;
    }
    share.bytes += copy.bytes;
    share.uploads.insert(upload.device.data());
  }
  return share;
}

std::vector<WorkerPiece> Waking::divide(std::vector<Mapping> mappings, const Sources& sources,
                                        std::size_t most_pieces) {
  std::vector<std::pair<Share, Mapping>> all;
  for (Mapping& mapping : mappings) {
    Share share = share_of(mapping, sources);
    all.emplace_back(std::move(share), std::move(mapping));
  }
  // The worker takes the largest shares. The rest goes by address, and so reads files in order.
  std::ranges::sort(all, {}, [](const auto& one) { return one.second.addresses.data(); });
  std::ranges::stable_sort(all, std::greater(), [](const auto& one) { return one.first.bytes; });
  std::vector<WorkerPiece> pieces;
  for (auto& [share, mapping] : all) {
    mappings_.push_back(std::move(mapping));
    if (share.bytes == 0 || pieces.size() == most_pieces) continue;
    pieces.push_back(std::move(share.piece));
    shares_.push_back(std::move(share));
  }
  return pieces;
}

Waking::Waking(Device& gpu, std::vector<Mapping> mappings, Snapshot& snapshot, WorkerLink& worker,
               std::uint64_t leave_free)
    : Waking(gpu, snapshot) {
  const Sources pinned = worker.list_pinned();
  auto pieces = divide(std::move(mappings), pinned, pinned.empty() ? 0 : most_handed_pieces());
  if (pieces.empty()) return;
  prefill_ = std::make_unique<Prefill>(worker, gpu, std::move(pieces), leave_free,
                                       std::vector<Descriptor>());
}

Waking::Waking(Device& gpu, std::vector<Mapping> mappings, Snapshot& snapshot, WorkerLink& worker,
               std::vector<Descriptor> filled)
    : Waking(gpu, snapshot) {
  const Sources sources = numbered(sources_of(mappings, snapshot));
  auto pieces = divide(std::move(mappings), sources, filled.size());
  prefill_ = std::make_unique<Prefill>(worker, gpu, std::move(pieces), 0, std::move(filled));
}

WakePlan Waking::plan(Device& gpu, std::vector<Mapping> mappings, Snapshot& snapshot) {
  const auto sources = sources_of(mappings, snapshot);
  WakePlan plan{getpid(), gpu.uuid()};
  for (const SharedSource* source : sources) {
    const auto file = source->file.lock();
    if (!file) return plan;  // It has been written to, and only this process has the old bytes.
    plan.sources.push_back(std::filesystem::read_symlink(file->self_path()));
  }
  plan.pieces =
      Waking(gpu, snapshot).divide(std::move(mappings), numbered(sources), most_handed_pieces());
  return plan;
}

void Waking::refill(Snapshot::Restoration restoration, const std::set<const std::byte*>& done,
                    Pipeline& pipeline, BackendStream& stream) {
  for (const std::span<std::byte> run : restoration.zeros)
    stream.fill(run.data(), std::byte{0}, run.size());
  std::vector<Codec::Chunk> packed;
  for (const auto& [end, offset, may_begin_allocation, packing] : restoration.uploads) {
    if (packing) packed.push_back({chunk_around(end, packing).data(), packing, end.data()});
  }
  std::erase_if(restoration.uploads,
                [&](const CopyRange& upload) { return done.contains(upload.device.data()); });
  pipeline.copy(Direction::upload, snapshot_, restoration.uploads);
  if (codec_ && !packed.empty()) codec_->unpack(packed, stream.native_handle());
}

// The worker reads a file's pages as they are now, and the file may have been written.
void Waking::mend(Snapshot::Ranges handed, std::uint64_t key, Pipeline& pipeline,
                  BackendStream& stream) {
  stream.synchronize();
  std::vector<Fingerprint> prints;
  try {
    prints = fingerprint_chunks(gpu_, handed, key);
  } catch (const Error& error) {
    log(text("the worker's bytes cannot be checked: {}", error.what()));
  }
  std::vector<std::span<std::byte>> wrong;
  for (std::size_t i = 0; i < handed.size(); ++i) {
    if (prints.empty() || !snapshot_.matches(handed[i], prints[i])) wrong.push_back(handed[i]);
  }
  for (const std::span<std::byte> chunk : wrong)
    refill(snapshot_.plan_restore({&chunk, 1}), {}, pipeline, stream);
}

std::uint64_t Waking::finish(std::uint64_t fingerprint_key) {
  if (snapshot_.has_packed_ranges()) codec_.emplace(gpu_);  // While the GPU has room for its code.
  Remapping remapping(gpu_, mappings_, prefill_.get(), shares_.size());
  // Its own, so that a program which never asked for vramp keeps no threads and no pinned memory.
  Pipeline pipeline(gpu_, PipelineOptions::for_this_process());
  const auto stream = gpu_.backend().create_stream();
  std::uint64_t copied = 0;
  std::vector<std::span<std::byte>> unchecked;
  for (std::size_t next = 0; next < mappings_.size();) {
    Snapshot::Restoration batch;
    std::set<const std::byte*> done;
    for (const bool is_workers : remapping.await_more()) {
      // One fill must not span two mappings, which may be of different address ranges.
      const auto chunks = chunks_of({&mappings_[next], 1});
      const auto [zeros, uploads] = snapshot_.plan_restore(chunks);
      batch.zeros.insert(batch.zeros.end(), zeros.begin(), zeros.end());
      batch.uploads.insert(batch.uploads.end(), uploads.begin(), uploads.end());
      if (is_workers) {
        done.merge(shares_[next].uploads);
        unchecked.insert(unchecked.end(), chunks.begin(), chunks.end());
      }
      ++next;
    }
    copied += bytes_in(batch.uploads);
    refill(std::move(batch), done, pipeline, *stream);
    // Most of it is checked while the worker is still copying.
    if (unchecked.size() * gpu_.backend().granularity() >= 4 * kGiB || next == mappings_.size())
      mend(std::exchange(unchecked, {}), fingerprint_key, pipeline, *stream);
  }
  stream->synchronize();
  for (const Mapping& mapping : mappings_) {
    if (!mapping.shared && mapping.access == Access::read)
      gpu_.backend().set_access(mapping.addresses, Access::read);
  }
  remapping.keep();
  return copied;
}

}  // namespace vramp::detail
