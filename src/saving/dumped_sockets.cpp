// The layout and the numbers are those of CRIU's images/fdinfo.proto and images/sk-unix.proto.

#include "saving/dumped_sockets.hpp"

#include <fcntl.h>
#include <protozero/pbf_reader.hpp>
#include <sys/socket.h>

#include <map>

#include "base/descriptor.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr std::size_t kCriuMagicBytes = 8;
constexpr std::uint32_t kUnixSocketField = 16;
constexpr std::uint32_t kExternalSocketFlag = 1;

struct DumpedSocket {
  std::uint32_t inode = 0;
  std::uint32_t type = 0;
  std::uint32_t flags = 0;
  std::uint32_t peer = 0;
};

DumpedSocket parse_dumped_socket(protozero::pbf_reader entry) {
  DumpedSocket socket;
  const std::map<std::uint32_t, std::uint32_t*> fields{
      {2, &socket.inode}, {3, &socket.type}, {6, &socket.flags}, {8, &socket.peer}};
  while (entry.next()) {
    if (const auto field = fields.find(entry.tag()); field != fields.end()) {
      *field->second = entry.get_uint32();
    } else {
      entry.skip();
    }
  }
  return socket;
}

/// By inode. After its magic numbers, the file has one message for each open file, each after its
/// length.
std::map<std::uint32_t, DumpedSocket> read_dumped_sockets(const std::filesystem::path& path) {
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

}  // namespace

std::vector<std::uint64_t> dumped_sockets_with_outside_peers(const std::filesystem::path& folder) {
  const auto sockets = read_dumped_sockets(folder / "files.img");
  std::vector<std::uint64_t> found;
  for (const auto& [inode, socket] : sockets) {
    if (socket.peer == 0) continue;
    const auto peer = sockets.find(socket.peer);
    if (peer == sockets.end()) {
      throw Error(Errc::refused, folder,
                  "it has connected to a Unix socket of another program, which has not accepted "
                  "the connection yet",
                  "Save it again once that program has.");
    }
    // CRIU connects a datagram socket again by its peer's name.
    if (socket.type != SOCK_DGRAM && (peer->second.flags & kExternalSocketFlag) != 0)
      found.push_back(inode);
  }
  return found;
}

}  // namespace vramp::detail
