#include "saving/dumped_files.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "base/resources.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "saving/criu_records.hpp"

namespace vramp::detail {
namespace {

struct DumpedSocket {
  std::uint64_t type = 0;
  bool is_outside = false;
  std::uint64_t peer = 0;
  std::string name;
};

/// By inode.
std::map<std::uint64_t, DumpedSocket> unix_sockets_in(const std::vector<CriuRecord>& files) {
  constexpr std::uint32_t kInode = 2;
  constexpr std::uint32_t kType = 3;
  constexpr std::uint32_t kFlags = 6;  // The lowest bit marks a socket outside the tree.
  constexpr std::uint32_t kPeer = 8;
  constexpr std::uint32_t kName = 11;
  std::map<std::uint64_t, DumpedSocket> sockets;
  for (const CriuRecord& entry : files) {
    const CriuRecord one(entry.bytes(kCriuUnixSocket));
    if (one.number(kInode) == 0) continue;
    sockets[one.number(kInode)] = {one.number(kType), (one.number(kFlags) & 1U) != 0,
                                   one.number(kPeer), one.bytes(kName)};
  }
  return sockets;
}

/// True for a file in /sys that has gone, such as the cgroup file that Go's runtime keeps open.
/// Also true for a file in /proc about a process outside the tree, whose id may be another's by
/// now.
bool is_stale_kernel_file(const std::string& path, std::span<const pid_t> own_ids) {
  constexpr std::string_view kProc = "/proc/";
  if (path.starts_with("/sys/")) return access(path.c_str(), F_OK) != 0;
  pid_t process = 0;
  if (path.starts_with(kProc)) std::istringstream(path.substr(kProc.size())) >> process;
  return process != 0 && std::ranges::count(own_ids, process) == 0;
}

/// CRIU connects a datagram socket again by its peer's name, and takes no replacement for it.
void require_datagram_peer(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = name.copy(std::data(address.sun_path), sizeof address.sun_path);
  const Descriptor probe(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(sizeof address.sun_family + length)) == 0)
    return;
  const std::string shown =
      name.starts_with('\0') ? '@' + name.substr(1) : name.substr(0, name.find('\0'));
  throw Error(Errc::refused, shown,
              text("it sends to the Unix socket {}, which nothing serves now", quote(shown)),
              "Start the program that served it, and restore again.");
}

/// It is a SEQPACKET socket, because writing to a closed stream socket raises SIGPIPE.
Descriptor hung_up_socket() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0)
    throw system_error(errno, "make", "a socket");
  close(ends[1]);
  return Descriptor(ends[0]);
}

}  // namespace

void require_restorable_sockets(const std::filesystem::path& folder, const OpenSockets& open) {
  const auto sockets = unix_sockets_in(read_criu_records(folder / kCriuFileTable));
  for (const auto& [inode, socket] : sockets) {
    if (socket.peer == 0) continue;
    const auto peer = sockets.find(socket.peer);
    if (peer == sockets.end()) {
      throw Error(Errc::refused, folder,
                  "it has connected to a Unix socket of another program, which has not accepted "
                  "the connection yet",
                  "Save it again once that program has.");
    }
    if (peer->second.is_outside && open.contains(inode) &&
        read_counter(open.at(inode), "scm_fds:") > 0) {
      throw Error(Errc::refused, folder,
                  "another program has sent it a file descriptor, which it has not received yet",
                  "Save it again once it has.");
    }
  }
}

std::map<std::string, Descriptor> replace_outside_files(const std::filesystem::path& folder,
                                                        std::span<const pid_t> own_ids) {
  const std::vector<CriuRecord> files = read_criu_records(folder / kCriuFileTable);
  const auto sockets = unix_sockets_in(files);
  std::map<std::string, Descriptor> replacements;
  for (const auto& [inode, socket] : sockets) {
    const auto peer = sockets.find(socket.peer);
    if (peer == sockets.end() || !peer->second.is_outside) continue;
    if (socket.type == SOCK_DGRAM) {
      require_datagram_peer(peer->second.name);
    } else {
      replacements[text("socket:[{}]", inode)] = hung_up_socket();
    }
  }
  for (const CriuRecord& entry : files) {
    constexpr std::uint32_t kPath = 6;
    const std::string path = CriuRecord(entry.bytes(kCriuRegularFile)).bytes(kPath);
    if (is_stale_kernel_file(path, own_ids))
      replacements[path.substr(1)] = Descriptor::open("/dev/null", O_RDWR);
  }
  return replacements;
}

}  // namespace vramp::detail
