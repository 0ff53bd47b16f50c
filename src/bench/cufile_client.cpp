#include "bench/cufile_client.hpp"

#include <cufile.h>
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "base/settings.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "device/gds.hpp"

namespace vramp::detail {
namespace {

constexpr unsigned kBatchEntries = 128;

void expect_of_cufile(const char* call, std::int64_t outcome, std::int64_t expected = 0) {
  if (outcome != expected)
    throw Error(OpError::io_error, call, text("{} gave {} instead of {}", call, outcome, expected));
}

}  // namespace

struct CufileClient::Functions {
  void* library;
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a member.
#define VRAMP_FIND(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(dlsym(library, #name));
  VRAMP_FIND(cuFileHandleRegister)
  VRAMP_FIND(cuFileHandleDeregister)
  VRAMP_FIND(cuFileBufRegister)
  VRAMP_FIND(cuFileBufDeregister)
  VRAMP_FIND(cuFileRead)
  VRAMP_FIND(cuFileWrite)
  VRAMP_FIND(cuFileBatchIOSetUp)
  VRAMP_FIND(cuFileBatchIOSubmit)
  VRAMP_FIND(cuFileBatchIOGetStatus)
  VRAMP_FIND(cuFileBatchIODestroy)
#undef VRAMP_FIND
  // NOLINTEND(bugprone-macro-parentheses)
};

void tune_nvidias_library() {
  void* library = dlopen(gds_library_setting().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return;
  const auto set_size = reinterpret_cast<decltype(&cuFileSetParameterSizeT)>(
      dlsym(library, "cuFileSetParameterSizeT"));
  const auto set_slabs = reinterpret_cast<decltype(&cuFileSetParameterPosixPoolSlabArray)>(
      dlsym(library, "cuFileSetParameterPosixPoolSlabArray"));
  if (set_size == nullptr || set_slabs == nullptr) return;
  setenv("CUFILE_LOGFILE_PATH", "/dev/null", 0);
  set_size(CUFILE_PARAM_EXECUTION_MAX_IO_THREADS, 16);
  set_size(CUFILE_PARAM_EXECUTION_MAX_REQUEST_PARALLELISM, 8);
  constexpr std::array<std::size_t, 3> kKibibytes{4, 1024, 16384};
  constexpr std::array<std::size_t, 3> kCounts{256, 256, 64};
  set_slabs(kKibibytes.data(), kCounts.data(), kCounts.size());
}

CufileClient::CufileClient(void* library, Device& gpu, Descriptor file, std::span<std::byte> buffer,
                           Registration registration)
    : cufile_(std::make_unique<Functions>(Functions{library})),
      gpu_(gpu),
      file_(std::move(file)),
      buffer_(buffer),
      registration_(registration) {
  const InContext context(&gpu_);
  CUfileDescr_t description{CU_FILE_HANDLE_TYPE_OPAQUE_FD, {file_.get()}, nullptr};
  expect_of_cufile("cuFileHandleRegister",
                   cufile_->cuFileHandleRegister(&handle_, &description).err);
  if (registration == Registration::buffer)
    expect_of_cufile("cuFileBufRegister",
                     cufile_->cuFileBufRegister(buffer.data(), buffer.size(), 0).err);
}

CufileClient::~CufileClient() {
  if (batch_ != nullptr) cufile_->cuFileBatchIODestroy(batch_);
  if (registration_ == Registration::buffer) cufile_->cuFileBufDeregister(buffer_.data());
  cufile_->cuFileHandleDeregister(handle_);
}

void CufileClient::read(std::uint64_t offset, std::size_t bytes) const {
  const InContext context(&gpu_);
  const auto at = static_cast<off_t>(offset);
  expect_of_cufile("cuFileRead", cufile_->cuFileRead(handle_, buffer_.data(), bytes, at, at),
                   static_cast<ssize_t>(bytes));
}

void CufileClient::write(std::uint64_t offset, std::size_t bytes) const {
  const InContext context(&gpu_);
  const auto at = static_cast<off_t>(offset);
  expect_of_cufile("cuFileWrite", cufile_->cuFileWrite(handle_, buffer_.data(), bytes, at, at),
                   static_cast<ssize_t>(bytes));
}

void CufileClient::read_batch(std::span<const std::uint64_t> offsets, std::size_t bytes) {
  const InContext context(&gpu_);
  if (cufile_->cuFileBatchIOSetUp == nullptr)
    throw Error(OpError::io_not_supported, "cufile", "that libcufile has no batches");
  if (batch_ == nullptr)
    expect_of_cufile("cuFileBatchIOSetUp", cufile_->cuFileBatchIOSetUp(&batch_, kBatchEntries).err);
  std::vector<CUfileIOParams_t> entries;
  entries.reserve(offsets.size());
  for (const std::uint64_t offset : offsets) {
    const auto at = static_cast<off_t>(offset);
    entries.push_back(
        {CUFILE_BATCH, {{buffer_.data(), at, at, bytes}}, handle_, CUFILE_READ, nullptr});
  }
  auto left = static_cast<unsigned>(entries.size());
  expect_of_cufile("cuFileBatchIOSubmit",
                   cufile_->cuFileBatchIOSubmit(batch_, left, entries.data(), 0).err);
  std::vector<CUfileIOEvents_t> events(left, {nullptr, CUFILE_WAITING, 0});
  while (left > 0) {
    unsigned count = left;
    timespec timeout{2, 0};
    expect_of_cufile(
        "cuFileBatchIOGetStatus",
        cufile_->cuFileBatchIOGetStatus(batch_, left, &count, events.data(), &timeout).err);
    if (count == 0) expect_of_cufile("the count of events", 0, left);
    for (const CUfileIOEvents_t& event : std::span(events).first(count))
      expect_of_cufile("an entry", static_cast<ssize_t>(event.ret), static_cast<ssize_t>(bytes));
    left -= count;
  }
}

void CufileClient::sync() const {
  if (fdatasync(file_.get()) != 0) throw system_error(errno, "write to", "the benchmark's file");
}

}  // namespace vramp::detail
