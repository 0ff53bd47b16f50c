#include "protocol/remembered.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/replacement.hpp"
#include "base/settings.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

constexpr std::string_view kRememberedPrefix = "name-";

}  // namespace

// A path or a name may have any character, so its hash names the folder or the file.
RememberedNames::RememberedNames(const std::filesystem::path& keeper_directory) {
  if (const auto state = state_directory_setting()) {
    const auto keeper = (keeper_directory / "").lexically_normal();
    folder_ = *state / "remembered" / hex_hash(keeper.native());
  }
}

std::filesystem::path RememberedNames::file_of(const std::string& name) const {
  return folder_ / text("{}{}", kRememberedPrefix, hex_hash(name));
}

bool RememberedNames::empty() const {
  std::error_code absent;
  return std::filesystem::is_empty(folder_, absent) || absent;
}

bool RememberedNames::contains(const std::string& name) const {
  return !folder_.empty() && access(file_of(name).c_str(), F_OK) == 0;
}

std::vector<BundleRecord> RememberedNames::all() const {
  std::vector<BundleRecord> bundles;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, absent)) {
    if (!entry.path().filename().native().starts_with(kRememberedPrefix)) continue;
    const auto failure = failure_of([&] {
      const Descriptor file = Descriptor::open(entry, O_RDONLY | O_NONBLOCK);
      const BundleRecord bundle =
          std::get<Found>(decode_message(read_to_end(file.get(), entry.path()))).bundle;
      require_valid_name(bundle.name);
      bundles.push_back(bundle);
    });
    if (failure)
      log(text("the remembered name in {} cannot be read", quote(entry.path().native())));
  }
  return bundles;
}

void RememberedNames::remember(const BundleRecord& bundle) const {
  if (folder_.empty()) {
    throw Error(Errc::invalid_argument, bundle.name, "there is no folder for remembered names",
                "Set HOME or XDG_STATE_HOME.");
  }
  std::error_code failure;
  std::filesystem::create_directories(folder_, failure);
  if (failure) throw system_error(failure.value(), "create", folder_);
  const std::string bytes = encode_message(Found{bundle});
  Replacement file(file_of(bundle.name), bytes.size());
  write_all(file.descriptor().get(), bytes_of(bytes), folder_);
  file.commit(Replacement::Sync::yes);
}

void RememberedNames::forget(const std::string& name) const {
  if (!contains(name)) return;
  if (unlink(file_of(name).c_str()) != 0 && errno != ENOENT)
    throw system_error(errno, "remove", file_of(name));
  fsync(Descriptor::open(folder_, O_RDONLY | O_DIRECTORY).get());
}

}  // namespace vramp::detail
