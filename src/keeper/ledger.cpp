#include "keeper/ledger.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {

// An earlier version's ledger was a plain file of the same name.
Ledger::Ledger(const KeeperDirectory& directory) : folder_(directory.ledger()) {
  unlink(folder_.c_str());
  make_folder();
}

std::vector<BundleRecord> Ledger::recover() const {
  std::error_code absent;
  const std::vector<std::filesystem::path> files(
      std::filesystem::directory_iterator(folder_, absent), {});
  std::vector<BundleRecord> bundles;
  std::set<std::filesystem::path> needed;
  for (const auto& file : files) {
    if (!file.filename().native().starts_with("name-")) continue;
    const auto failure = failure_of([&] {
      const Descriptor opened = Descriptor::open(file, O_RDONLY | O_NONBLOCK);
      const BundleRecord& bundle = bundles.emplace_back(
          std::get<Found>(decode_message(read_to_end(opened.get(), file))).bundle);
      needed.insert({file, token_of(bundle.storage.id)});
    });
    if (failure) log("a name in the ledger is damaged or of another version, so it is ignored");
  }
  for (const auto& file : files) {
    if (!needed.contains(file)) unlink(file.c_str());
  }
  return bundles;
}

void Ledger::write(const BundleRecord& bundle) const {
  make_folder();
  const auto draft = folder_ / "draft";
  try {
    write_all(Descriptor::open(draft, O_WRONLY | O_CREAT | O_TRUNC).get(),
              bytes_of(encode_message(Found{bundle})), "the ledger");
    if (rename(draft.c_str(), file_of(bundle.name).c_str()) != 0)
      throw system_error(errno, "write to", "the ledger");
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
}

void Ledger::erase(const std::string& name) const noexcept { unlink(file_of(name).c_str()); }

Descriptor Ledger::issue_token(std::uint64_t storage_id) const {
  make_folder();
  Descriptor token(open(token_of(storage_id).c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0600));
  // On a full disk the load goes on, and only the next keeper will not know of its holders.
  if (!token) return Descriptor::open("/dev/null", O_RDONLY);
  try_lock_byte(token.get(), 0, ByteLock::shared, "the ledger");
  return token;
}

bool Ledger::is_held(std::uint64_t storage_id) const {
  const Descriptor probe(open(token_of(storage_id).c_str(), O_RDONLY | O_CLOEXEC));
  if (!probe) return errno != ENOENT;  // Being short of descriptors is no reason to forget a name.
  return is_byte_locked(probe.get(), 0);
}

void Ledger::erase_token(std::uint64_t storage_id) const noexcept {
  unlink(token_of(storage_id).c_str());
}

// A name may have any character, so it cannot be a file's.
std::filesystem::path Ledger::file_of(const std::string& name) const {
  return folder_ / ("name-" + hex_hash(name));
}

std::filesystem::path Ledger::token_of(std::uint64_t storage_id) const {
  return folder_ / text("token-{:016x}", storage_id);
}

// It is made again each time, since cleaners of /tmp may remove it.
void Ledger::make_folder() const noexcept { mkdir(folder_.c_str(), S_IRWXU); }

}  // namespace vramp::detail
