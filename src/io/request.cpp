#include "io/request.hpp"

#include "base/cpu_cache.hpp"
#include "base/mutex.hpp"
#include "base/text.hpp"
#include "device/backend.hpp"
#include "device/pinned_buffer.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

/// Demoting speeds up a group of 64 KiB reads by a quarter, and slows one of 4 KiB reads.
constexpr std::size_t kWorthDemoting = 32 * kKiB;

/// What one thread needs to move a little to or from a GPU.
struct BounceBuffer {
  explicit BounceBuffer(Device& gpu)
      : memory(gpu, kBounceBytes), stream(gpu.backend().create_stream()) {}

  PinnedBuffer memory;
  std::unique_ptr<BackendStream> stream;
};

/// There are as many as threads have needed at once.
class BounceBuffers {
 public:
  static std::shared_ptr<BounceBuffer> borrow(Device& gpu) {
    auto& pool = gpu.backend().services().get<BounceBuffers>(
        [] { return std::make_shared<BounceBuffers>(); });
    MutexLock lock(pool.mutex_);
    if (pool.idle_.empty()) {
      lock.unlock();
      auto made = std::make_unique<BounceBuffer>(gpu);
      lock.lock();
      pool.idle_.reserve(++pool.count_);
      pool.idle_.push_back(std::move(made));
    }
    BounceBuffer* bounce = pool.idle_.back().release();
    pool.idle_.pop_back();
    lock.unlock();
    return {bounce, [&pool](BounceBuffer* returned) {
              const MutexLock again(pool.mutex_);
              pool.idle_.emplace_back(returned);
            }};
  }

 private:
  Mutex mutex_;
  std::vector<std::unique_ptr<BounceBuffer>> idle_ GUARDED_BY(mutex_);
  std::size_t count_ GUARDED_BY(mutex_) = 0;
};

std::size_t exchange_with_file(const IoRequest& request, std::span<std::byte> host,
                               const TransferControl& control) {
  control.check(request.file->name());
  if (request.opcode == Opcode::read) return request.file->read_some(host, request.offset);
  request.file->put(request.offset, host);
  return host.size();
}

/// Calls `step(request, its place in staging, result)` for those that have not failed.
template <class Step>
void for_each_staged(std::span<const IoRequest> requests, std::span<IoResult> results,
                     std::span<std::byte> staging, Step step) {
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const auto place = staging.first(requests[i].memory.size());
    staging = staging.subspan(place.size());
    if (!results[i].failure)
      results[i].failure = failure_of([&] { step(requests[i], place, results[i]); });
  }
}

void copy_through_bounce_buffer(Device& gpu, std::span<const IoRequest> requests,
                                std::span<IoResult> results, const TransferControl& control) {
  require_own(gpu);
  const auto bounce = BounceBuffers::borrow(gpu);
  const bool reads = requests.front().opcode == Opcode::read;
  std::vector<OneCopy> copies;
  for_each_staged(
      requests, results, bounce->memory.bytes(),
      [&](const IoRequest& request, std::span<std::byte> place, IoResult& result) {
        if (reads) result.bytes = exchange_with_file(request, place, control);
        if (requests.size() > 1 && result.bytes >= kWorthDemoting)
          demote_from_core(place.first(result.bytes));
        copies.push_back(reads ? OneCopy{request.memory.data(), place.data(), result.bytes}
                               : OneCopy{place.data(), request.memory.data(), place.size()});
      });
  // The driver takes calls one at a time, at about 3 us each.
  if (copies.size() < 2 || !bounce->stream->copy_together(copies)) {
    auto next = copies.begin();
    for (IoResult& result : results) {
      if (result.failure) continue;
      const OneCopy& copy = *next++;
      result.failure = failure_of([&] {
        bounce->stream->copy(reads ? CopyKind::upload : CopyKind::download, copy.target,
                             copy.source, copy.bytes);
      });
    }
  }
  try {
    bounce->stream->synchronize();
  } catch (...) {
    // The last way to know that the copies have let go. If this fails too, nothing runs any more.
    failure_of([&] { bounce->stream->synchronize(); });
    throw;
  }
  if (reads) return;
  for_each_staged(requests, results, bounce->memory.bytes(),
                  [&](const IoRequest& request, std::span<std::byte> place, IoResult& result) {
                    result.bytes = exchange_with_file(request, place, control);
                  });
}

std::size_t bytes_in_file(const IoRequest& request) {
  const std::uint64_t size = request.file->size();
  return std::min(request.memory.size(), size - std::min(size, request.offset));
}

std::size_t perform_by_gds(const IoRequest& request, const TransferControl& control) {
  constexpr std::size_t kSlice = 256 * kMiB;  // It cannot be stopped within a call.
  // A read that passes the end of the file would overwrite more of the buffer than it counts.
  const std::size_t bytes =
      request.opcode == Opcode::read ? bytes_in_file(request) : request.memory.size();
  std::size_t done = 0;
  while (done < bytes) {
    control.check(request.file->name());
    const auto slice = request.memory.subspan(done, std::min(kSlice, bytes - done));
    const std::size_t count = request.file->gds()->transfer(
        request.opcode, request.buffer.gpu, request.buffer.base, slice, request.offset + done);
    if (count == 0) break;
    done += count;
  }
  if (request.opcode == Opcode::read || done == request.memory.size()) return done;
  throw Error(OpError::io_error, request.file->name(),
              text("libcufile wrote only {} of {} bytes to {}", done, request.memory.size(),
                   quote(request.file->name())));
}

std::size_t perform_alone(const IoRequest& request, const TransferControl& control) {
  IoResult result;
  perform_small({&request, 1}, {&result, 1}, control);
  if (result.failure) std::rethrow_exception(result.failure);
  return result.bytes;
}

std::size_t read_in_parts(const IoRequest& request, const TransferControl& control) {
  IoRequest part = request;
  for (std::size_t at = 0; at < request.memory.size(); at += kPartBytes) {
    part.memory = request.memory.subspan(at, std::min(kPartBytes, request.memory.size() - at));
    part.offset = request.offset + at;
    if (const std::size_t count = perform_alone(part, control); count < kPartBytes)
      return at + count;
  }
  return request.memory.size();
}

std::size_t read_large(const IoRequest& request, const TransferControl& control) {
  const std::size_t bytes = bytes_in_file(request);
  // Files such as those of /proc claim a small size that is not theirs.
  if (bytes <= kPartBytes) return read_in_parts(request, control);
  const FileRange range{&request.file->source(), request.offset, bytes, request.memory.data()};
  Pipeline::of(request.buffer.device()).read({&range, 1}, control);
  return bytes;
}

std::size_t write_large(const IoRequest& request, const TransferControl& control) {
  // With the ragged start apart, whole blocks land aligned in the ring, as O_DIRECT needs.
  const std::size_t head = round_up(request.offset, kDiskBlock) - request.offset;
  Pipeline& pipeline = Pipeline::of(request.buffer.device());
  for (const CopyRange& range : {CopyRange{request.memory.first(head), request.offset},
                                 CopyRange{request.memory.subspan(head), request.offset + head}})
    pipeline.copy(Direction::download, *request.file, {&range, 1}, control);
  return request.memory.size();
}

}  // namespace

IoRequest IoRequest::of(const File& file, Opcode opcode, const void* buffer, std::size_t bytes,
                        std::uint64_t offset) {
  // An empty array often has no address.
  return checked(opcode, file.state(), bytes == 0 ? BufferExtent() : BufferExtent::of(buffer), 0,
                 bytes, offset);
}

IoRequest IoRequest::checked(Opcode opcode, std::shared_ptr<OpenFile> file,
                             const BufferExtent& buffer, std::size_t buffer_offset,
                             std::size_t bytes, std::uint64_t offset) {
  file->require_fit_for(opcode, offset, bytes);
  return {opcode, std::move(file), buffer, buffer.slice(buffer_offset, bytes), offset};
}

std::error_code io_code_of(const std::exception_ptr& failure) noexcept {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    if (error.code().category() != error_category()) return error.code();
    if (error.code() == Errc::device_failure) return OpError::cuda_driver_error;
    if (error.code() == Errc::no_device) return OpError::device_not_found;
    if (error.code() == Errc::out_of_memory) return OpError::nomem_error;
    if (error.code() == Errc::invalid_argument) return OpError::invalid_value;
    return error.code() == Errc::forked ? OpError::invalid_context_error : OpError::io_error;
  } catch (const std::bad_alloc&) {
    return OpError::nomem_error;
  } catch (...) {
    return OpError::internal_error;
  }
}

void perform_small(std::span<const IoRequest> requests, std::span<IoResult> results,
                   const TransferControl& control) noexcept {
  if (Device* gpu = requests.front().buffer.gpu) {
    const auto failure =
        failure_of([&] { copy_through_bounce_buffer(*gpu, requests, results, control); });
    for (IoResult& result : results) result.failure = result.failure ? result.failure : failure;
    return;
  }
  for (std::size_t i = 0; i < requests.size(); ++i) {
    results[i].failure = failure_of(
        [&] { results[i].bytes = exchange_with_file(requests[i], requests[i].memory, control); });
  }
}

std::size_t perform(const IoRequest& request, const TransferControl& control) {
  if (request.memory.empty()) return 0;
  if (request.file->gds() != nullptr) return perform_by_gds(request, control);
  if (!request.is_small())
    return request.opcode == Opcode::read ? read_large(request, control)
                                          : write_large(request, control);
  return perform_alone(request, control);
}

}  // namespace vramp::detail
