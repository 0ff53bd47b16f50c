#include "compat/cufile/cufile_boundary.hpp"

#include "base/log.hpp"

namespace vramp::compat {
namespace {

std::error_code logged_code_of(const std::exception_ptr& failure) noexcept {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    detail::log(error.what());
  } catch (...) {
    detail::log("an unknown exception was thrown");
  }
  return detail::io_code_of(failure);
}

}  // namespace

void refuse(OpError code) { throw Error(code, "cufile", make_error_code(code).message()); }

void* new_handle() noexcept {
  static std::atomic<std::uintptr_t> last{0};
  return reinterpret_cast<void*>(last += 16);
}

CUfileError_t outcome_of(const std::exception_ptr& failure) noexcept {
  if (!failure) return {CU_FILE_SUCCESS, CUDA_SUCCESS};
  const std::error_code code = logged_code_of(failure);
  return {code.category() == op_error_category() ? static_cast<CUfileOpError>(code.value())
                                                 : CU_FILE_INTERNAL_ERROR,
          code == OpError::cuda_driver_error ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS};
}

ssize_t count_of(const detail::IoResult& result) noexcept {
  if (!result.failure) return static_cast<ssize_t>(result.bytes);
  const std::error_code code = logged_code_of(result.failure);
  if (code.category() == op_error_category()) return -code.value();
  errno = code.value();
  return -1;
}

detail::IoRequest request_of(Opcode opcode, std::shared_ptr<detail::OpenFile> file,
                             const detail::BufferExtent& buffer, std::size_t bytes,
                             off_t file_offset, off_t buffer_offset) {
  if (file_offset < 0 || buffer_offset < 0) refuse(OpError::invalid_value);
  return detail::IoRequest::checked(opcode, std::move(file), buffer,
                                    static_cast<std::size_t>(buffer_offset), bytes,
                                    static_cast<std::uint64_t>(file_offset));
}

}  // namespace vramp::compat
