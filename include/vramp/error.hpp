#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

namespace vramp {

/// Failures that have no errno. A failed system call keeps its own, in std::generic_category().
enum class Errc {
  invalid_argument = 1,
  not_found,       ///< No such file, bundle, tensor, tag or process.
  invalid_file,    ///< Damaged, incomplete, ambiguous, or another format.
  file_changed,    ///< Written to while it was being read.
  out_of_memory,   ///< Always thrown as OutOfMemory.
  no_device,       ///< The device does not exist, or this process cannot see it.
  device_failure,  ///< The driver refused a call.
  keeper_failure,
  timed_out,
  interrupted,
  forked,          ///< The object, or CUDA itself, belongs to the parent of this forked process.
  not_allocated,   ///< The address was freed already, or is not one that the manager gave out.
  parked,          ///< The tag has to be woken first.
  refused,         ///< Not possible in the present state; nothing has changed.
  already_exists,  ///< The name is taken.
  wrong_type,      ///< The name holds another kind of thing, or one of another type or shape.
  too_large,       ///< A message does not fit; it is never cut short.
  peer_died,
  peer_closed,
  canceled,
};

/// As the enum spells it.
std::string_view to_string(Errc errc) noexcept;

const std::error_category& error_category() noexcept;
std::error_code make_error_code(Errc errc) noexcept;

/// Everything that vramp throws, std::bad_alloc and the caller's own callbacks aside.
/// what() is the cause, then the advice on a line of its own. It is valid UTF-8 and safe to print:
/// control characters that came from a file or a name are escaped.
class Error : public std::runtime_error {
 public:
  Error(std::error_code code, std::string subject, std::string_view cause,
        std::string_view advice = {});

  [[nodiscard]] std::error_code code() const noexcept { return code_; }

  /// The file, name or device concerned, not escaped.
  [[nodiscard]] const std::string& subject() const noexcept { return *subject_; }

  /// Puts "`action`: " in front of what().
  void add_context(std::string_view action);

 private:
  std::error_code code_;
  std::shared_ptr<const std::string> subject_;  // Shared, so that copying never throws.
};

/// What a request for memory ran into.
enum class Limit { device, hard_limit, pool_maximum };
std::string_view to_string(Limit limit) noexcept;

class OutOfMemory : public Error {
 public:
  /// For a full device.
  OutOfMemory(const std::string& device, std::uint64_t needed, std::uint64_t available);
  OutOfMemory(const std::string& device, std::uint64_t needed, std::uint64_t available, Limit limit,
              std::string_view cause, std::string_view advice);

  [[nodiscard]] std::uint64_t needed() const noexcept { return needed_; }
  [[nodiscard]] std::uint64_t available() const noexcept { return available_; }
  [[nodiscard]] Limit limit() const noexcept { return limit_; }

 private:
  std::uint64_t needed_;
  std::uint64_t available_;
  Limit limit_;
};

}  // namespace vramp

template <>
struct std::is_error_code_enum<vramp::Errc> : std::true_type {};
