#include "saving/sockets.hpp"

#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <sys/socket.h>

#include <cstring>
#include <fstream>
#include <map>

#include "base/descriptor.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "suspend/tcp_sockets.hpp"

namespace vramp::detail {
namespace {

/// Netlink's messages and attributes are padded to four bytes.
std::string_view after(std::string_view bytes, std::size_t length) {
  return bytes.substr(std::min(bytes.size(), round_up(length, 4)));
}

void note_socket(std::string_view message, const OpenSockets& own, UnixSockets& found) {
  const auto socket = first_in<unix_diag_msg>(message);
  if (!own.contains(socket.udiag_ino)) return;
  for (auto rest = after(message, sizeof socket); !rest.empty();) {
    const auto attribute = first_in<nlattr>(rest);
    const std::string_view value = rest.substr(0, attribute.nla_len).substr(sizeof attribute);
    if (attribute.nla_type == UNIX_DIAG_NAME && value.starts_with('/'))
      found.bound_paths.emplace_back(value.substr(0, value.find('\0')));
    // CRIU connects a datagram socket again by its peer's name.
    if (const auto peer = first_in<std::uint32_t>(value); attribute.nla_type == UNIX_DIAG_PEER &&
                                                          socket.udiag_type != SOCK_DGRAM &&
                                                          peer != 0 && !own.contains(peer))
      found.with_outside_peer.push_back(socket.udiag_ino);
    rest = after(rest, attribute.nla_len);
  }
}

std::map<std::uint64_t, Listener> listeners_by_inode() {
  std::map<std::uint64_t, Listener> all;
  for (const char* path : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream table(path);
    for (const TcpSocket& socket : parse_tcp_sockets(table)) {
      if (socket.is_listening) all[socket.inode] = {socket.local_address, socket.local_port};
    }
  }
  return all;
}

bool is_any_address(const Listener& listener) {
  return listener.address.find_first_not_of('0') == std::string::npos;
}

}  // namespace

// /proc does not tell a socket's peer.
UnixSockets unix_sockets_among(const OpenSockets& sockets) {
  struct {
    nlmsghdr header;
    unix_diag_req body;
  } request{};
  request.header = {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP, 0, 0};
  request.body.sdiag_family = AF_UNIX;
  request.body.udiag_states = ~0U;
  request.body.udiag_show = UDIAG_SHOW_NAME | UDIAG_SHOW_PEER;
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel || send(kernel.get(), &request, sizeof request, 0) < 0)
    throw system_error(errno, "list", "the Unix sockets");

  UnixSockets found;
  for (std::string buffer(64 * kKiB, '\0');;) {
    const ssize_t count = recv(kernel.get(), buffer.data(), buffer.size(), 0);
    if (count < 0) throw system_error(errno, "list", "the Unix sockets");
    for (std::string_view rest(buffer.data(), static_cast<std::size_t>(count)); !rest.empty();) {
      const auto header = first_in<nlmsghdr>(rest);
      const std::string_view body = rest.substr(0, header.nlmsg_len).substr(sizeof header);
      if (header.nlmsg_type == NLMSG_DONE) return found;
      if (header.nlmsg_type == NLMSG_ERROR)
        throw system_error(-first_in<int>(body), "list", "the Unix sockets");
      note_socket(body, sockets, found);
      rest = after(rest, header.nlmsg_len);
    }
  }
}

std::vector<Listener> listeners_among(const OpenSockets& sockets) {
  std::vector<Listener> found;
  for (const auto& [inode, listener] : listeners_by_inode()) {
    if (sockets.contains(inode)) found.push_back(listener);
  }
  return found;
}

void require_free_ports(const std::vector<Listener>& wanted) {
  for (const auto& [inode, other] : listeners_by_inode()) {
    for (const Listener& own : wanted) {
      if (own.port != other.port ||
          (own.address != other.address && !is_any_address(own) && !is_any_address(other)))
        continue;
      throw Error(Errc::refused, std::to_string(own.port), text("port {} is in use", own.port),
                  text("`ss -ltnp 'sport = {}'` shows by whom.", own.port));
    }
  }
}

}  // namespace vramp::detail
