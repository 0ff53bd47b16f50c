#include "keeper/ledger.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <random>

#include "base/log.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/wire.hpp"

namespace vramp::detail {

std::vector<BundleRecord> Ledger::read() const {
  if (!directory_.has_ledger()) return {};
  const std::string bytes =
      read_to_end(Descriptor::open(directory_.ledger(), O_RDONLY).get(), "ledger");
  WireReader reader(bytes);
  std::uint32_t version = 0;
  std::vector<BundleRecord> bundles;
  reader.get(version);
  if (version == kProtocolVersion) reader.get(bundles);
  if (version == kProtocolVersion && reader.finished()) return bundles;
  log("the ledger is damaged or of another version, so it is ignored");
  return {};
}

void Ledger::write(const std::vector<BundleRecord>& bundles) const {
  const auto ledger = directory_.ledger();
  const auto draft = ledger.native() + ".new";
  if (!bundles.empty()) {
    WireWriter writer;
    writer.put(kProtocolVersion);
    writer.put(bundles);
    try {
      write_all(Descriptor::open(draft, O_WRONLY | O_CREAT | O_TRUNC).get(),
                bytes_of(writer.bytes()), draft);
      if (rename(draft.c_str(), ledger.c_str()) == 0) return;
      throw system_error(errno, "rename", draft);
    } catch (const Error& error) {
      log(text("bundles will not survive this keeper's death: {}", error.what()));
    }
  }
  unlink(draft.c_str());
  unlink(ledger.c_str());
}

Descriptor Ledger::issue_token(std::uint64_t storage_id) const {
  Descriptor token = Descriptor::open(directory_.tokens(), O_RDONLY | O_CREAT);
  try_lock_byte(token.get(), storage_id, ByteLock::shared, directory_.path());
  return token;
}

bool Ledger::is_held(std::uint64_t storage_id) const {
  const Descriptor probe(open(directory_.tokens().c_str(), O_RDONLY | O_CLOEXEC));
  if (!probe) return errno != ENOENT;  // Being short of descriptors is no reason to forget a name.
  return is_byte_locked(probe.get(), storage_id);
}

std::uint64_t Ledger::new_storage_id() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>(1, std::uint64_t{1} << 62U)(entropy);
}

}  // namespace vramp::detail
