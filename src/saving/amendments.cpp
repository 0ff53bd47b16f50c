#include "saving/amendments.hpp"

#include <netinet/in.h>

#include <algorithm>
#include <csignal>

#include "base/descriptor.hpp"
#include "base/text.hpp"
#include "saving/criu_records.hpp"
#include "saving/supervisor.hpp"

namespace vramp::detail {
namespace {

/// vramp checks the files itself, and knows which may change. CRIU would refuse a log that the
/// program also reads, and a held file that another process wrote to just before the dump.
void forget_size(CriuRecord& file) {
  constexpr std::uint32_t kSize = 8;
  file.set_numbers(kSize, {});
}

/// CRIU binds a connection to its old address, which the machine may no longer have. So both ends
/// of an IPv4 connection move to the loopback network. One within the tree then works as before.
/// Any other gives what it had received, and is then reset, as its real peer would reset it.
void move_to_loopback(CriuRecord& socket) {
  constexpr std::uint32_t kProtocol = 5;
  constexpr std::uint32_t kPeersPort = 8;
  constexpr std::uint32_t kOwnAddress = 11;
  constexpr std::uint32_t kPeersAddress = 12;
  if (socket.number(kProtocol) != IPPROTO_TCP || socket.number(kPeersPort) == 0) return;
  for (const std::uint32_t end : {kOwnAddress, kPeersAddress}) {
    std::vector<std::uint64_t> words = socket.numbers(end);
    const bool is_ipv4_in_ipv6 =
        words.size() == 4 && words[0] == 0 && words[1] == 0 && words[2] == htonl(0xFFFF);
    if (words.size() != 1 && !is_ipv4_in_ipv6) return;
    const std::uint32_t address = ntohl(static_cast<std::uint32_t>(words.back()));
    words.back() = htonl((std::uint32_t{IN_LOOPBACKNET} << 24U) | (address & 0xFF'FFFFU));
    socket.set_numbers(end, words);
  }
}

/// Such a signal was meant for the process that was being saved. It would end every restored one.
void drop_signals_to_end(CriuRecord& core) {
  constexpr std::uint32_t kProcess = 3;
  constexpr std::uint32_t kPendingSignals = 10;
  constexpr std::uint32_t kSignal = 1;
  constexpr std::uint32_t kSignalInfo = 1;
  const auto asks_to_end = [](const CriuRecord& signal) {
    const auto info = first_in<siginfo_t>(signal.bytes(kSignalInfo));
    return std::ranges::count(kSignalsToEnd, info.si_signo) > 0;
  };
  core.edit(kProcess, [&](CriuRecord& process) {
    process.edit(kPendingSignals, [&](CriuRecord& queue) { queue.erase_if(kSignal, asks_to_end); });
  });
}

}  // namespace

void amend_dump(const std::filesystem::path& folder, std::span<const pid_t> pids) {
  edit_criu_records(folder / kCriuFileTable, [](CriuRecord& entry) {
    entry.edit(kCriuRegularFile, forget_size);
    entry.edit(kCriuInternetSocket, move_to_loopback);
  });
  for (const pid_t pid : pids)
    edit_criu_records(folder / text("core-{}.img", pid), drop_signals_to_end);
}

}  // namespace vramp::detail
