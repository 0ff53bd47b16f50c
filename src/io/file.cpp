#include "vramp/file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "io/ordered.hpp"
#include "io/thread_pool.hpp"

namespace vramp {
namespace detail {
namespace {

void fulfil(std::promise<std::size_t>& promise, const IoResult& result) {
  if (result.failure) {
    promise.set_exception(result.failure);
  } else {
    promise.set_value(result.bytes);
  }
}

std::future<std::size_t> start_on_pool(IoRequest request) {
  const auto promise = std::make_shared<std::promise<std::size_t>>();
  auto future = promise->get_future();
  ThreadPool& pool = ThreadPool::general(request.buffer.gpu != nullptr);
  pool.add([&pool, promise, request = std::move(request)] {
    IoResult result;
    result.failure = failure_of([&] { result.bytes = perform(request, {pool.until_exit()}); });
    fulfil(*promise, result);
  });
  return future;
}

std::future<std::size_t> start_on_stream(StreamView stream, const IoRequest& request) {
  const auto promise = std::make_shared<std::promise<std::size_t>>();
  auto future = promise->get_future();
  perform_in_order(
      stream, request.buffer, [request] { return request; },
      [promise](const IoResult& result) { fulfil(*promise, result); });
  return future;
}

}  // namespace
}  // namespace detail

File File::open(const std::filesystem::path& path, const FileOptions& options) {
  using namespace detail;
  require_no_nul(path);
  // A pipe would block without that flag.
  const auto file = Descriptor::open(
      path, (options.mode == OpenMode::read ? O_RDONLY : O_RDWR | O_CREAT) | O_NONBLOCK, 0666);
  // libcufile does DMA only with O_DIRECT. A file system that refuses it is used without.
  const bool direct = options.direct || chosen_engine(options.engine) == Engine::gds;
  if (!direct || fcntl(file.get(), F_SETFL, O_DIRECT) != 0) fcntl(file.get(), F_SETFL, 0);
  auto opened = std::make_shared<OpenFile>(file.get(), path, options.engine);
  // Last, so that a file which the engine refuses is left as it was.
  if (options.mode == OpenMode::write && ftruncate(file.get(), 0) != 0)
    throw system_error(errno, "empty", path);
  return File(std::move(opened));
}

File File::from_descriptor(int fd, Engine engine) {
  return File(std::make_shared<detail::OpenFile>(fd, detail::text("descriptor {}", fd), engine));
}

std::size_t File::read(void* buffer, std::size_t bytes, std::uint64_t offset,
                       const Deadline& deadline) const {
  return detail::perform(detail::IoRequest::of(*this, Opcode::read, buffer, bytes, offset),
                         {deadline});
}

std::size_t File::write(const void* buffer, std::size_t bytes, std::uint64_t offset,
                        const Deadline& deadline) const {
  return detail::perform(detail::IoRequest::of(*this, Opcode::write, buffer, bytes, offset),
                         {deadline});
}

std::future<std::size_t> File::read_async(void* buffer, std::size_t bytes,
                                          std::uint64_t offset) const {
  return detail::start_on_pool(detail::IoRequest::of(*this, Opcode::read, buffer, bytes, offset));
}

std::future<std::size_t> File::write_async(const void* buffer, std::size_t bytes,
                                           std::uint64_t offset) const {
  return detail::start_on_pool(detail::IoRequest::of(*this, Opcode::write, buffer, bytes, offset));
}

std::future<std::size_t> File::read_async(StreamView stream, void* buffer, std::size_t bytes,
                                          std::uint64_t offset) const {
  return detail::start_on_stream(stream,
                                 detail::IoRequest::of(*this, Opcode::read, buffer, bytes, offset));
}

std::future<std::size_t> File::write_async(StreamView stream, const void* buffer, std::size_t bytes,
                                           std::uint64_t offset) const {
  return detail::start_on_stream(
      stream, detail::IoRequest::of(*this, Opcode::write, buffer, bytes, offset));
}

std::uint64_t File::size() const { return file_->size(); }
Engine File::engine() const noexcept {
  return file_->gds() != nullptr ? Engine::gds : Engine::vramp;
}
void File::sync() const { file_->sync(); }

}  // namespace vramp
