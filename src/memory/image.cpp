#include "memory/image.hpp"

#include <thread>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/error.hpp"

// Each transfer has a pipeline of its own, so that a program which never asked for vramp is left
// with no workers and no pinned memory.

namespace vramp::detail {
namespace {

constexpr std::size_t kFirstBatchBytes = 128 * kMiB;

std::vector<std::byte*> private_chunks(std::span<const Mapping> mappings, std::size_t chunk_bytes) {
  std::vector<std::byte*> chunks;
  for (const Mapping& mapping : mappings) {
    for (std::size_t at = 0; !mapping.shared && at < mapping.addresses.size(); at += chunk_bytes)
      chunks.push_back(&mapping.addresses[at]);
  }
  return chunks;
}

/// The end of a batch of at least `bytes` that begins at `first`.
std::size_t end_of_batch(std::span<const Mapping> mappings, std::size_t first, std::size_t bytes) {
  for (std::size_t sum = 0; first < mappings.size() && sum < bytes; ++first)
    sum += mappings[first].addresses.size();
  return first;
}

/// Runs both at once, and throws what either did.
void side_by_side(const std::function<void()>& first, const std::function<void()>& second) {
  std::exception_ptr seconds_failure;
  std::thread helper = start_thread("vramp-map", [&] {
    exempt_this_thread();
    seconds_failure = failure_of(second);
  });
  const std::exception_ptr failure = failure_of(first);
  helper.join();
  if (failure || seconds_failure) std::rethrow_exception(failure ? failure : seconds_failure);
}

}  // namespace

std::uint64_t Image::save(std::vector<Mapping> mappings, const std::filesystem::path& folder,
                          const Deadline& deadline) {
  const std::size_t chunk_bytes = gpu_.backend().granularity();
  auto copies = std::move(copies_);  // A failure leaves no copy that is half renewed.
  if (!copies || copies->folder() != folder)
    copies = std::make_unique<ChunkCopies>(chunk_bytes, folder);

  const std::vector<std::byte*> chunks = private_chunks(mappings, chunk_bytes);
  std::optional<std::vector<Fingerprint>> prints;
  try {
    prints = fingerprint_chunks(gpu_, chunks, chunk_bytes, copies->key());
  } catch (const Error& error) {
    log(text("every chunk is copied, since none has a fingerprint: {}", error.what()));
  }
  const std::vector<CopyRange> downloads = copies->renew(chunks, prints);
  if (!downloads.empty()) {
    Pipeline(gpu_, PipelineOptions::for_this_process())
        .copy(Direction::download, *copies, downloads, {.deadline = deadline});
    copies->commit();
  }
  copies_ = std::move(copies);
  mappings_ = std::move(mappings);
  return downloads.size() * chunk_bytes;
}

void Image::evacuate() noexcept {
  for (const Mapping& mapping : mappings_) mapping.evacuate();
}

std::uint64_t Image::wake() {
  std::size_t mapped = 0;
  std::uint64_t copied = 0;
  try {
    if (!mappings_.empty()) put_back(mapped, copied);
  } catch (...) {
    gpu_.backend().drain();
    for (const Mapping& mapping : std::span(mappings_).first(mapped)) mapping.evacuate();
    throw;
  }
  return copied;
}

// While one batch is filled, the next and larger one is mapped.
void Image::put_back(std::size_t& mapped, std::uint64_t& copied) {
  Pipeline pipeline(gpu_, PipelineOptions::for_this_process());
  const auto stream = gpu_.backend().create_stream();
  for (std::size_t filled = 0, batch_bytes = kFirstBatchBytes; filled < mappings_.size();
       batch_bytes = std::min(2 * batch_bytes, 64 * kGiB)) {
    const auto ready = std::span(mappings_).subspan(filled, mapped - filled);
    const std::size_t end = end_of_batch(mappings_, mapped, batch_bytes);
    side_by_side([&] { copied += refill(ready, pipeline, *stream); },
                 [&] {
                   for (; mapped < end; ++mapped) mappings_[mapped].reinstate();
                 });
    filled += ready.size();
  }
  stream->synchronize();
  for (const Mapping& mapping : mappings_) {
    if (!mapping.shared && mapping.access == Access::read)
      gpu_.backend().set_access(mapping.addresses, Access::read);
  }
}

std::uint64_t Image::refill(std::span<const Mapping> batch, Pipeline& pipeline,
                            BackendStream& stream) {
  const std::size_t chunk_bytes = gpu_.backend().granularity();
  std::vector<CopyRange> uploads;
  for (const Mapping& mapping : batch) {
    std::size_t zeros = 0;
    const auto write_zeros_before = [&](std::byte* end) {
      if (zeros > 0) stream.fill(end - zeros, std::byte{0}, zeros);
      zeros = 0;
    };
    for (std::byte* chunk : private_chunks({&mapping, 1}, chunk_bytes)) {
      if (const auto copy = copies_->copy_of(chunk)) {
        write_zeros_before(chunk);
        uploads.push_back(*copy);
      } else {
        zeros += chunk_bytes;
      }
    }
    write_zeros_before(mapping.addresses.data() + mapping.addresses.size());
  }
  pipeline.copy(Direction::upload, *copies_, uploads);
  return uploads.size() * chunk_bytes;
}

}  // namespace vramp::detail
