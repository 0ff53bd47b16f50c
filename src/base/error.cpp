#include "vramp/error.hpp"

#include "base/text.hpp"

namespace vramp {
namespace {

class Category final : public std::error_category {
 public:
  [[nodiscard]] const char* name() const noexcept override { return "vramp"; }

  [[nodiscard]] std::string message(int value) const override {
    switch (static_cast<Errc>(value)) {
      case Errc::invalid_argument:
        return "invalid argument";
      case Errc::not_found:
        return "not found";
      case Errc::invalid_file:
        return "invalid file";
      case Errc::file_changed:
        return "file changed";
      case Errc::out_of_memory:
        return "out of memory";
      case Errc::no_device:
        return "no such device";
      case Errc::device_failure:
        return "device failure";
      case Errc::keeper_failure:
        return "keeper failure";
      case Errc::timed_out:
        return "timed out";
      case Errc::interrupted:
        return "interrupted";
      case Errc::forked:
        return "inherited across fork";
    }
    return "unknown error";
  }
};

std::string compose(std::string_view cause, std::string_view advice) {
  std::string message = detail::printable(cause) + '.';
  if (!advice.empty()) message += '\n' + detail::printable(advice);
  return message;
}

}  // namespace

const std::error_category& error_category() noexcept {
  // Never destroyed, since threads may fail while the process exits.
  static const auto* const category = new Category;  // NOLINT(bugprone-unhandled-exception-at-new)
  return *category;
}

std::error_code make_error_code(Errc errc) noexcept {
  return {static_cast<int>(errc), error_category()};
}

Error::Error(std::error_code code, std::string subject, std::string_view cause,
             std::string_view advice)
    : std::runtime_error(compose(cause, advice)),
      code_(code),
      subject_(std::make_shared<const std::string>(std::move(subject))) {}

void Error::add_context(std::string_view action) {
  std::runtime_error::operator=(std::runtime_error(detail::printable(action) + ": " + what()));
}

OutOfMemory::OutOfMemory(const std::string& device, std::uint64_t needed, std::uint64_t available)
    : Error(Errc::out_of_memory, device,
            detail::text("the request needs {} on {} and {} is free", detail::human_bytes(needed),
                         device, detail::human_bytes(available)),
            "Nothing was allocated. `vramp ls` shows what vramp holds, and `vramp drop` frees it."),
      needed_(needed),
      available_(available) {}

}  // namespace vramp
