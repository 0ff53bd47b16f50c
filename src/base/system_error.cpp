#include "base/system_error.hpp"

#include "base/resources.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

/// Names the limits of this process that could be behind the error.
std::string advice_for(int error_number) {
  if (error_number == EMFILE) return "Raise the limit on open files (`ulimit -n`).";
  std::string limits;
  const auto name = [&](int resource, std::string_view what, char flag) {
    const auto limit = process_limit(resource);
    if (!limit) return;
    limits +=
        text("{}{} {} (`ulimit -{}`)", limits.empty() ? "" : " and ",
             resource == RLIMIT_NPROC ? std::to_string(*limit) : human_bytes(*limit), what, flag);
  };
  // A thread fails with EAGAIN when there is no room for its stack, too.
  if (error_number == ENOMEM || error_number == EAGAIN) {
    name(RLIMIT_AS, "of address space", 'v');
    name(RLIMIT_DATA, "of data", 'd');
  }
  if (error_number == EAGAIN) name(RLIMIT_NPROC, "threads of its user", 'u');
  if (error_number == EFBIG) name(RLIMIT_FSIZE, "in a file or in shared memory", 'f');
  return limits.empty() ? "" : text("This process is limited to {}.", limits);
}

}  // namespace

Error system_error(int error_number, std::string_view action, const std::string& subject) {
  const std::error_code code(error_number, std::generic_category());
  return {error_number == ENOENT ? make_error_code(Errc::not_found) : code, subject,
          text("cannot {} {}: {}", action, quote(subject), code.message()),
          advice_for(error_number)};
}

Error out_of_host_memory() {
  return {std::make_error_code(std::errc::not_enough_memory), "host", "out of host memory",
          advice_for(ENOMEM)};
}

}  // namespace vramp::detail
