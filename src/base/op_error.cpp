#include "vramp/op_error.hpp"

#include <array>
#include <string>

namespace vramp {
namespace {

struct OpErrorWords {
  std::string_view name;
  std::string_view message;
};

constexpr OpErrorWords kUnknownOpError{"unknown", "not an error of cuFile's"};

// From 5001 on.
constexpr auto kOpErrorWords = std::to_array<OpErrorWords>({
    {"driver_not_initialized", "the library is not open, or could not start"},
    {"driver_invalid_props", "a property has a value that makes no sense"},
    {"driver_unsupported_limit", "a property is outside its limits"},
    {"driver_version_mismatch", "the kernel module does not suit the library"},
    {"driver_version_read_error", "the kernel module's version cannot be read"},
    {"driver_closing", "the library is closing"},
    {"platform_not_supported", "this machine cannot do GPUDirect Storage"},
    {"io_not_supported", "this file cannot be used that way"},
    {"device_not_supported", "this GPU cannot do GPUDirect Storage"},
    {"nvfs_driver_error", "the kernel module has refused a call"},
    {"cuda_driver_error", "the CUDA driver has refused a call"},
    {"cuda_pointer_invalid", "the address is not a GPU's"},
    {"cuda_memory_type_invalid", "that kind of memory cannot be used"},
    {"cuda_pointer_range_error", "the range passes the end of its allocation"},
    {"cuda_context_mismatch", "the memory is of another CUDA context"},
    {"invalid_mapping_size", "more is to be pinned than is allowed"},
    {"invalid_mapping_range", "the range passes the end of the registered buffer"},
    {"invalid_file_type", "that is not a regular file"},
    {"invalid_file_open_flag", "the file was not opened for that"},
    {"dio_not_set", "the file was opened without O_DIRECT"},
    kUnknownOpError,
    {"invalid_value", "an argument is wrong"},
    {"memory_already_registered", "the buffer is registered already"},
    {"memory_not_registered", "the buffer is not registered"},
    {"permission_denied", "access to the file or the kernel module is denied"},
    {"driver_already_open", "the library is open already"},
    {"handle_not_registered", "the file is not registered"},
    {"handle_already_registered", "the file is registered already"},
    {"device_not_found", "there is no such GPU"},
    {"internal_error", "something has gone wrong inside the library"},
    {"getnewfd_failed", "the file cannot be opened a second time"},
    kUnknownOpError,
    {"nvfs_setup_error", "the kernel module could not be set up"},
    {"io_disabled", "the settings forbid GPUDirect Storage for this file"},
    {"batch_submit_failed", "the entries could not be submitted"},
    {"gpu_memory_pinning_failed", "GPU memory could not be pinned"},
    {"batch_full", "the batch has no room for that many entries"},
    {"async_not_supported", "this stream cannot order file I/O"},
    {"internal_batch_setup_error", "the batch could not be made"},
    {"internal_batch_submit_error", "the library has failed while submitting"},
    {"internal_batch_getstatus_error", "the batch's events could not be read"},
    {"internal_batch_cancel_error", "the batch could not be canceled"},
    {"nomem_error", "the library is out of memory"},
    {"io_error", "the transfer has failed"},
    {"internal_buf_register_error", "the library has failed while registering a buffer"},
    {"hash_opr_error", "one of the library's tables has failed"},
    {"invalid_context_error", "the CUDA context is not valid"},
    {"nvfs_internal_driver_error", "something has gone wrong inside the kernel module"},
    {"batch_nocompat_error", "the entry needs compatibility mode, which is off"},
    {"io_max_error", "the end of cuFile's range of errors"},
});
static_assert(5000 + kOpErrorWords.size() == static_cast<std::size_t>(OpError::io_max_error));

OpErrorWords op_error_words(int value) {
  if (value == 0) return {"success", "success"};
  const auto index = static_cast<std::size_t>(value) - 5001;
  return index < kOpErrorWords.size() ? kOpErrorWords[index] : kUnknownOpError;
}

class OpErrorCategory final : public std::error_category {
 public:
  [[nodiscard]] const char* name() const noexcept override { return "cufile"; }

  [[nodiscard]] std::string message(int value) const override {
    return std::string(op_error_words(value).message);
  }
};

}  // namespace

std::string_view to_string(OpError error) noexcept {
  return op_error_words(static_cast<int>(error)).name;
}

const std::error_category& op_error_category() noexcept {
  // Never destroyed, since threads may fail while the process exits.
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new)
  static const auto* const category = new OpErrorCategory;
  return *category;
}

std::error_code make_error_code(OpError error) noexcept {
  return {static_cast<int>(error), op_error_category()};
}

}  // namespace vramp
