// The layout and the numbers are those of CRIU's images/fdinfo.proto and images/sk-unix.proto.

#include "saving/dumped_sockets.hpp"

#include <fcntl.h>
#include <protozero/pbf_reader.hpp>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "base/resources.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

constexpr std::size_t kCriuMagicBytes = 8;
constexpr std::uint32_t kUnixSocketField = 16;
constexpr std::uint32_t kExternalSocketFlag = 1;
constexpr std::uint32_t kSocketNameField = 11;

struct DumpedSocket {
  std::uint32_t inode = 0;
  std::uint32_t type = 0;
  std::uint32_t criu_flags = 0;
  std::uint32_t peer = 0;
  std::string name;

  [[nodiscard]] bool is_outside() const noexcept { return (criu_flags & kExternalSocketFlag) != 0; }
};

DumpedSocket parse_dumped_socket(protozero::pbf_reader entry) {
  DumpedSocket socket;
  const std::map<std::uint32_t, std::uint32_t*> numbers{
      {2, &socket.inode}, {3, &socket.type}, {6, &socket.criu_flags}, {8, &socket.peer}};
  while (entry.next()) {
    if (const auto number = numbers.find(entry.tag()); number != numbers.end()) {
      *number->second = entry.get_uint32();
    } else if (entry.tag() == kSocketNameField) {
      socket.name = entry.get_bytes();
    } else {
      entry.skip();
    }
  }
  return socket;
}

/// By inode. After its magic numbers, the file has one message for each open file, each after its
/// length.
std::map<std::uint32_t, DumpedSocket> read_dumped_sockets(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "files.img";
  const std::string bytes = read_to_end(Descriptor::open(path, O_RDONLY).get(), path);
  std::map<std::uint32_t, DumpedSocket> sockets;
  for (auto rest = std::string_view(bytes).substr(kCriuMagicBytes); !rest.empty();) {
    std::uint32_t length = 0;
    rest.copy(reinterpret_cast<char*>(&length), sizeof length);
    const std::string_view message = rest.substr(sizeof length, length);
    rest.remove_prefix(sizeof length + message.size());
    protozero::pbf_reader file(message.data(), message.size());
    if (!file.next(kUnixSocketField)) continue;
    const DumpedSocket socket = parse_dumped_socket(file.get_message());
    sockets[socket.inode] = socket;
  }
  return sockets;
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

/// It is no stream socket, since writing to one of those would end the program with SIGPIPE.
Descriptor hung_up_socket() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0)
    throw system_error(errno, "make", "a socket");
  close(ends[1]);
  return Descriptor(ends[0]);
}

}  // namespace

void require_restorable_sockets(const std::filesystem::path& folder, const OpenSockets& open) {
  const auto sockets = read_dumped_sockets(folder);
  for (const auto& [inode, socket] : sockets) {
    if (socket.peer == 0) continue;
    const auto peer = sockets.find(socket.peer);
    if (peer == sockets.end()) {
      throw Error(Errc::refused, folder,
                  "it has connected to a Unix socket of another program, which has not accepted "
                  "the connection yet",
                  "Save it again once that program has.");
    }
    if (peer->second.is_outside() && read_counter(open.at(inode), "scm_fds:") > 0) {
      throw Error(Errc::refused, folder,
                  "another program has sent it a file descriptor, which it has not received yet",
                  "Save it again once it has.");
    }
  }
}

std::map<std::string, Descriptor> replacements_for_sockets(const std::filesystem::path& folder) {
  const auto sockets = read_dumped_sockets(folder);
  std::map<std::string, Descriptor> replacements;
  for (const auto& [inode, socket] : sockets) {
    const auto peer = sockets.find(socket.peer);
    if (peer == sockets.end() || !peer->second.is_outside()) continue;
    if (socket.type == SOCK_DGRAM) {
      require_datagram_peer(peer->second.name);
    } else {
      replacements[text("socket:[{}]", inode)] = hung_up_socket();
    }
  }
  return replacements;
}

}  // namespace vramp::detail
