#include "base/system_error.hpp"

#include "base/text.hpp"

namespace vramp::detail {

Error system_error(int error_number, std::string_view action, const std::string& subject) {
  const std::error_code code(error_number, std::generic_category());
  return {error_number == ENOENT ? make_error_code(Errc::not_found) : code, subject,
          text("cannot {} {}: {}", action, quote(subject), code.message()),
          error_number == EMFILE ? "Raise the limit on open files (`ulimit -n`)." : ""};
}

}  // namespace vramp::detail
