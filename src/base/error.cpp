#include "vramp/error.hpp"

#include <array>

#include "base/text.hpp"

namespace vramp {
namespace {

struct ErrcWords {
  std::string_view name;
  std::string_view message;
};

// In the order of the enum.
constexpr auto kErrcWords = std::to_array<ErrcWords>({
    {"invalid_argument", "invalid argument"},
    {"not_found", "not found"},
    {"invalid_file", "invalid file"},
    {"file_changed", "file changed"},
    {"out_of_memory", "out of memory"},
    {"no_device", "no such device"},
    {"device_failure", "device failure"},
    {"keeper_failure", "keeper failure"},
    {"timed_out", "timed out"},
    {"interrupted", "interrupted"},
    {"forked", "inherited across fork"},
    {"not_allocated", "not a live block of this manager: freed already, or from elsewhere"},
    {"parked", "the tag is parked"},
    {"refused", "refused"},
    {"already_exists", "the name is taken"},
    {"wrong_type", "wrong type"},
    {"too_large", "message too large"},
    {"peer_died", "peer died"},
    {"peer_closed", "peer closed"},
    {"canceled", "canceled"},
});
static_assert(kErrcWords.size() == static_cast<std::size_t>(Errc::canceled));

ErrcWords words_for(int value) {
  const auto index = static_cast<std::size_t>(value) - 1;
  return index < kErrcWords.size() ? kErrcWords[index] : ErrcWords{"unknown", "unknown error"};
}

class Category final : public std::error_category {
 public:
  [[nodiscard]] const char* name() const noexcept override { return "vramp"; }

  [[nodiscard]] std::string message(int value) const override {
    return std::string(words_for(value).message);
  }
};

std::string compose(std::string_view cause, std::string_view advice) {
  std::string message = detail::printable(cause) + '.';
  if (!advice.empty()) message += '\n' + detail::printable(advice);
  return message;
}

}  // namespace

std::string_view to_string(Errc errc) noexcept { return words_for(static_cast<int>(errc)).name; }

std::string_view to_string(Limit limit) noexcept {
  if (limit == Limit::device) return "device";
  return limit == Limit::hard_limit ? "hard_limit" : "pool_maximum";
}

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
    : OutOfMemory(
          device, needed, available, Limit::device,
          detail::text("the request needs {} on {} and {} is free", detail::human_bytes(needed),
                       device, detail::human_bytes(available)),
          "Nothing was allocated. `vramp ls` shows what vramp holds, and `vramp drop` frees it.") {}

OutOfMemory::OutOfMemory(const std::string& device, std::uint64_t needed, std::uint64_t available,
                         Limit limit, std::string_view cause, std::string_view advice)
    : Error(Errc::out_of_memory, device, cause, advice),
      needed_(needed),
      available_(available),
      limit_(limit) {}

}  // namespace vramp
