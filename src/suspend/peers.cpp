#include "suspend/peers.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <sstream>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/share_table.hpp"
#include "suspend/tcp_sockets.hpp"

namespace vramp::detail {
namespace {

constexpr std::string_view kGroupLabel = "vramp-group-";

/// Its tables of shares and its group markers, as /proc/PID/fd names them. A process that cannot be
/// seen has none.
std::set<std::string> ties_of_process(pid_t pid) {
  std::set<std::string> ties;
  failure_of([&] {
    for (std::string& file : ProcessHandle(pid).open_files()) {
      const std::string_view label = memory_file_label(file);
      if (label.starts_with(kShareTableLabel) || label.starts_with(kGroupLabel))
        ties.insert(std::move(file));
    }
  });
  return ties;
}

std::set<std::string> set_of_open_files(const ProcessHandle& process) {
  const std::vector<std::string> files = process.open_files();
  return {files.begin(), files.end()};
}

/// The kernel prints an address as 32-bit words, each in the machine's byte order.
std::string readable_address(const std::string& digits) {
  std::array<std::uint32_t, 4> words{};
  for (std::size_t i = 0; i < std::min(words.size(), digits.size() / 8); ++i)
    std::istringstream(digits.substr(8 * i, 8)) >> std::hex >> words[i];
  std::array<char, INET6_ADDRSTRLEN> shown{};
  inet_ntop(digits.size() == 8 ? AF_INET : AF_INET6, words.data(), shown.data(), shown.size());
  return shown.data();
}

}  // namespace

// Each communicator listens on a socket with such a name.
bool uses_nccl(const ProcessHandle& process) {
  std::set<std::string> sockets;
  std::ifstream table(live_entry(process.pid(), "net/unix"));
  for (std::string line; std::getline(table, line);) {
    if (line.find("tmp/nccl-socket-") == std::string::npos) continue;
    std::istringstream fields(line);
    std::string inode;
    for (int field = 0; field < 7; ++field) fields >> inode;
    sockets.insert(text("socket:[{}]", inode));
  }
  const auto is_nccls = [&](const std::string& file) { return sockets.contains(file); };
  return !sockets.empty() && std::ranges::any_of(process.open_files(), is_nccls);
}

bool has_shares(const ProcessHandle& process) {
  return std::ranges::any_of(ties_of_process(process.pid()), [](const std::string& file) {
    return memory_file_label(file).starts_with(kShareTableLabel);
  });
}

Descriptor make_group_marker(std::uint64_t number) {
  return create_memory_file(text("{}{:016x}", kGroupLabel, number).c_str(), 0);
}

void add_sharers(std::set<pid_t>& pids) {
  std::set<std::string> ties;
  for (const pid_t pid : pids) ties.merge(ties_of_process(pid));
  if (ties.empty()) return;
  std::map<pid_t, std::set<std::string>> others;
  for (const pid_t pid : all_process_ids()) {
    if (!pids.contains(pid)) others[pid] = ties_of_process(pid);
  }
  const auto is_tied = [&](const auto& other) {
    return pids.contains(other.first) ||
           std::ranges::any_of(other.second, [&](const auto& one) { return ties.contains(one); });
  };
  for (auto tied = std::ranges::find_if(others, is_tied); tied != others.end();
       tied = std::ranges::find_if(others, is_tied)) {
    if (pids.insert(tied->first).second) {
      failure_of([&] {
        for (const pid_t child : ProcessHandle(tied->first).descendants()) pids.insert(child);
      });
    }
    ties.merge(tied->second);
    others.erase(tied);
  }
}

std::optional<std::string> peer_on_another_host(std::istream& connections,
                                                const std::set<std::string>& open_files) {
  std::vector<TcpSocket> sockets = parse_tcp_sockets(connections);
  std::erase_if(sockets, [&](const TcpSocket& socket) {
    return !open_files.contains(text("socket:[{}]", socket.inode));
  });
  std::set<std::string> own_addresses;
  std::set<std::uint32_t> listening_ports;
  for (const TcpSocket& socket : sockets) {
    own_addresses.insert(socket.local_address);
    if (socket.is_listening) listening_ports.insert(socket.local_port);
  }
  std::map<std::string, std::set<bool>> directions;
  for (const TcpSocket& socket : sockets) {
    if (socket.is_listening || own_addresses.contains(socket.remote_address)) continue;
    std::set<bool>& seen = directions[socket.remote_address];
    seen.insert(listening_ports.contains(socket.local_port));
    std::string address = readable_address(socket.remote_address);
    if (seen.size() == 2 && !address.starts_with("127.")) return address;
  }
  return std::nullopt;
}

std::optional<std::string> peer_on_another_host(const ProcessHandle& process) {
  const std::set<std::string> files = set_of_open_files(process);
  for (const char* table : {"net/tcp", "net/tcp6"}) {
    std::ifstream connections(live_entry(process.pid(), table));
    if (auto address = peer_on_another_host(connections, files)) return address;
  }
  return std::nullopt;
}

}  // namespace vramp::detail
