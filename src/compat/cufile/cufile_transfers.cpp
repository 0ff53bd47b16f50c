// Files, buffers, and reads and writes that block or that a stream orders.

#include <sys/stat.h>

#include "base/mutex.hpp"
#include "base/text.hpp"
#include "compat/cufile/cufile_boundary.hpp"
#include "compat/cufile/cufile_statistics.hpp"
#include "device/viewed_stream.hpp"
#include "io/ordered.hpp"

namespace vramp::compat {
namespace {

struct RegisteredFile {
  int fd;
  std::pair<dev_t, ino_t> identity;  // A number may have been closed and used again.
  std::shared_ptr<detail::OpenFile> file;
};

struct RegisteredStreams {
  vramp::detail::Mutex mutex;
  std::map<CUstream, std::pair<std::uint64_t, unsigned>> ids_and_flags GUARDED_BY(mutex);
};

Handles<RegisteredFile>& files() { return detail::process_local<Handles<RegisteredFile>>(); }

ssize_t transfer_now(Opcode opcode, CUfileHandle_t handle, const void* base, std::size_t bytes,
                     off_t file_offset, off_t buffer_offset) {
  const Moment start = std::chrono::steady_clock::now();
  detail::BufferExtent buffer;
  detail::IoResult result;
  result.failure = detail::failure_of([&] {
    auto file = file_of(handle);
    buffer = detail::BufferExtent::of(base);
    result.bytes =
        perform(request_of(opcode, std::move(file), buffer, bytes, file_offset, buffer_offset), {});
  });
  count_transfer(opcode, buffer.gpu, result, start);
  return count_of(result);
}

/// CUfileIOVec_t.
struct BufferPart {
  void* base;
  std::size_t bytes;
};

/// One range of the file, to or from the parts in turn. Nothing moves unless all are well formed.
ssize_t transfer_parts(Opcode opcode, CUfileHandle_t handle, const BufferPart* parts,
                       std::size_t count, off_t file_offset, unsigned flags) {
  const Moment start = std::chrono::steady_clock::now();
  std::vector<detail::IoRequest> requests;
  detail::IoResult result;
  result.failure = detail::failure_of([&] {
    const auto file = file_of(handle);
    if (flags != 0 || count == 0) refuse(OpError::invalid_value);
    for (const auto& [base, bytes] : std::span(&required(parts), count)) {
      if (bytes == 0) continue;
      requests.push_back(
          request_of(opcode, file, detail::BufferExtent::of(base), bytes, file_offset, 0));
      if (__builtin_add_overflow(file_offset, bytes, &file_offset)) refuse(OpError::invalid_value);
    }
    for (const detail::IoRequest& request : requests) {
      const std::size_t moved = perform(request, {});
      result.bytes += moved;
      if (moved < request.memory.size()) break;  // The file ends here.
    }
  });
  count_transfer(opcode, requests.empty() ? nullptr : requests.front().buffer.gpu, result, start);
  return count_of(result);
}

/// An argument that is read now if the stream's flags say so, else when the stream gets there.
template <class T>
class Late {
 public:
  Late(const T* place, unsigned is_fixed)
      : place_(&required(place)), is_fixed_(is_fixed != 0), fixed_(is_fixed_ ? *place : T()) {}
  T operator()() const { return is_fixed_ ? fixed_ : *place_; }

 private:
  const T* place_;
  bool is_fixed_;
  T fixed_;
};

/// A new stream can have the handle of one that was never deregistered. 0 if it cannot be told.
std::uint64_t id_of(CUstream stream) noexcept {
  std::uint64_t id = 0;
  detail::failure_of([&] {
    const auto borrowed =
        detail::device_of(StreamView::native(stream)).backend().borrow_stream(stream);
    if (!borrowed->capture()) id = borrowed->id();
  });
  return id;
}

unsigned flags_of(CUstream stream) {
  auto& streams = detail::process_local<RegisteredStreams>();
  vramp::detail::MutexLock lock(streams.mutex);
  const auto found = streams.ids_and_flags.find(stream);
  if (found == streams.ids_and_flags.end()) return 0;
  const auto [id, flags] = found->second;
  lock.unlock();
  return id == id_of(stream) ? flags : 0;
}

CUfileError_t transfer_in_order(Opcode opcode, CUfileHandle_t handle, void* base,
                                const size_t* size, const off_t* file_offset,
                                const off_t* buffer_offset, ssize_t* count, CUstream stream) {
  return guarded([&] {
    const unsigned flags = flags_of(stream);
    const Late bytes(size, flags & CU_FILE_STREAM_FIXED_FILE_SIZE);
    const Late in_file(file_offset, flags & CU_FILE_STREAM_FIXED_FILE_OFFSET);
    const Late in_buffer(buffer_offset, flags & CU_FILE_STREAM_FIXED_BUF_OFFSET);
    required(count);
    const auto file = file_of(handle);
    const auto buffer = detail::BufferExtent::of(base);
    const auto start = std::make_shared<Moment>();
    detail::perform_in_order(
        StreamView::native(stream), buffer,
        [=] {
          *start = std::chrono::steady_clock::now();
          return request_of(opcode, file, buffer, bytes(), in_file(), in_buffer());
        },
        [=](const detail::IoResult& result) {
          count_transfer(opcode, buffer.gpu, result, *start);
          const ssize_t outcome = count_of(result);
          *count = outcome == -1 ? -errno : outcome;  // The program cannot see this thread's.
        });
  });
}

}  // namespace

std::shared_ptr<detail::OpenFile> file_of(CUfileHandle_t handle) {
  return files()
      .at(handle, handle == nullptr ? OpError::invalid_value : OpError::handle_not_registered)
      ->file;
}

}  // namespace vramp::compat

using namespace vramp;
using namespace vramp::compat;

// NOLINTBEGIN(readability-identifier-naming): the parameters have cufile.h's names.

CUfileError_t cuFileHandleRegister(CUfileHandle_t* fh, CUfileDescr_t* descr) {
  return counted(&CUfileStatsLevel1_t::hdl_register_ops, guarded([&] {
    open_driver_if_closed();
    required(fh);
    const auto type = std::bit_cast<FileHandleType>(required(descr).type);
    if (type != FileHandleType::opaque_fd) refuse(OpError::io_not_supported);
    const int fd = descr->handle.fd;
    auto file = File::from_descriptor(fd, Engine::vramp).state();
    struct stat status{};
    fstat(fd, &status);
    const auto added = std::make_shared<RegisteredFile>(
        RegisteredFile{fd, {status.st_dev, status.st_ino}, std::move(file)});
    void* const handle = files().add(added, [&](const RegisteredFile& other) {
      return other.fd == fd && other.identity == added->identity;
    });
    if (handle == nullptr) refuse(OpError::handle_already_registered);
    *fh = handle;
  }));
}

void cuFileHandleDeregister(CUfileHandle_t fh) {
  count_call(&CUfileStatsLevel1_t::hdl_deregister_ops, files().remove(fh));
}

CUfileError_t cuFileBufRegister(const void* bufPtr_base, size_t length, int flags) {
  return counted(&CUfileStatsLevel1_t::buf_register_ops, guarded([&] {
    open_driver_if_closed();
    if ((flags & ~(CU_FILE_RDMA_REGISTER | CU_FILE_RDMA_RELAXED_ORDERING)) != 0)
      refuse(OpError::invalid_value);
    register_buffer(bufPtr_base, length, Engine::vramp);
  }));
}

CUfileError_t cuFileBufDeregister(const void* bufPtr_base) {
  return counted(&CUfileStatsLevel1_t::buf_deregister_ops, guarded([&] {
    if (bufPtr_base == nullptr) refuse(OpError::invalid_value);
    deregister_buffer(bufPtr_base);
  }));
}

ssize_t cuFileRead(CUfileHandle_t fh, void* bufPtr_base, size_t size, off_t file_offset,
                   off_t bufPtr_offset) {
  return transfer_now(Opcode::read, fh, bufPtr_base, size, file_offset, bufPtr_offset);
}

ssize_t cuFileWrite(CUfileHandle_t fh, const void* bufPtr_base, size_t size, off_t file_offset,
                    off_t bufPtr_offset) {
  return transfer_now(Opcode::write, fh, bufPtr_base, size, file_offset, bufPtr_offset);
}

CUfileError_t cuFileReadAsync(CUfileHandle_t fh, void* bufPtr_base, size_t* size_p,
                              off_t* file_offset_p, off_t* bufPtr_offset_p, ssize_t* bytes_read_p,
                              CUstream stream) {
  return transfer_in_order(Opcode::read, fh, bufPtr_base, size_p, file_offset_p, bufPtr_offset_p,
                           bytes_read_p, stream);
}

CUfileError_t cuFileWriteAsync(CUfileHandle_t fh, void* bufPtr_base, size_t* size_p,
                               off_t* file_offset_p, off_t* bufPtr_offset_p,
                               ssize_t* bytes_written_p, CUstream stream) {
  return transfer_in_order(Opcode::write, fh, bufPtr_base, size_p, file_offset_p, bufPtr_offset_p,
                           bytes_written_p, stream);
}

// NOLINTEND(readability-identifier-naming)

// These came after the oldest cufile.h that this builds with, so only their symbols have its names.
extern "C" {
ssize_t read_parts(CUfileHandle_t handle, const void* parts, size_t count, off_t file_offset,
                   unsigned flags) asm("cuFileReadv");
ssize_t write_parts(CUfileHandle_t handle, const void* parts, size_t count, off_t file_offset,
                    unsigned flags) asm("cuFileWritev");
}

ssize_t read_parts(CUfileHandle_t handle, const void* parts, size_t count, off_t file_offset,
                   unsigned flags) {
  return transfer_parts(Opcode::read, handle, static_cast<const BufferPart*>(parts), count,
                        file_offset, flags);
}

ssize_t write_parts(CUfileHandle_t handle, const void* parts, size_t count, off_t file_offset,
                    unsigned flags) {
  return transfer_parts(Opcode::write, handle, static_cast<const BufferPart*>(parts), count,
                        file_offset, flags);
}

CUfileError_t cuFileStreamRegister(CUstream stream, unsigned flags) {
  return guarded([&] {
    open_driver_if_closed();
    if (flags >= 2 * CU_FILE_STREAM_PAGE_ALIGNED_INPUTS) refuse(OpError::invalid_value);
    const std::uint64_t id = id_of(stream);
    auto& streams = detail::process_local<RegisteredStreams>();
    const vramp::detail::MutexLock lock(streams.mutex);
    streams.ids_and_flags[stream] = {id, flags};
  });
}

CUfileError_t cuFileStreamDeregister(CUstream stream) {
  return guarded([&] {
    auto& streams = detail::process_local<RegisteredStreams>();
    const vramp::detail::MutexLock lock(streams.mutex);
    if (streams.ids_and_flags.erase(stream) == 0) refuse(OpError::invalid_value);
  });
}
