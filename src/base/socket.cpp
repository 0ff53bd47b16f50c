#include "base/socket.hpp"

#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr std::size_t kMostDescriptors = 253;  // The kernel's limit for one message.

constexpr const char* kSocketName = "vramp's socket";

struct ControlBuffer {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostDescriptors * sizeof(int))> bytes{};
};

Descriptor open_socket(const std::filesystem::path& path) {
  Descriptor opened(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!opened) throw system_error(errno, "open a socket for", path.native());
  return opened;
}

template <class Call>
int call_with_address(Call call, const Descriptor& socket, const std::filesystem::path& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  if (path.native().size() >= sizeof address.sun_path) {
    throw system_error(ENAMETOOLONG, "use the socket", path.native());
  }
  path.native().copy(address.sun_path, path.native().size());
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

SocketStatus status_after_failure(std::string_view action) {
  if (errno == EAGAIN) return SocketStatus::would_block;
  if (errno == EPIPE || errno == ECONNRESET) return SocketStatus::closed;
  const int error_number = errno;
  throw system_error(error_number, action, kSocketName);
}

}  // namespace

Descriptor listen_at(const std::filesystem::path& path) {
  Descriptor listener = open_socket(path);
  if (call_with_address(bind, listener, path) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    throw system_error(errno, "listen at", path.native());
  }
  return listener;
}

Descriptor connect_to(const std::filesystem::path& path) {
  Descriptor connection = open_socket(path);
  if (call_with_address(connect, connection, path) == 0) return connection;
  if (errno == ENOENT || errno == ECONNREFUSED || errno == EAGAIN) return {};
  throw system_error(errno, "connect to", path.native());
}

void serve_own_user(const Descriptor& listener, const char* thread_name,
                    void (*serve)(const Descriptor& connection)) {
  const auto admit = [&listener, thread_name, serve] {
    wait_for(listener.get(), POLLIN, {}, "a connection");
    const auto connection = std::make_shared<Descriptor>(
        accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!*connection) throw system_error(errno, "accept", "a connection");
    if (const uid_t user = peer_of(*connection).uid; user != geteuid() && user != 0) return;
    start_thread(thread_name, [connection, thread_name, serve] {
      try {
        serve(*connection);
      } catch (const std::exception& error) {
        log(text("{} has dropped a connection: {}", thread_name, error.what()));
      }
    }).detach();
  };
  start_thread(thread_name, [admit] {
    for (;;) {
      // It fails when the process is out of descriptors or threads, which may pass.
      if (failure_of(admit)) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }).detach();
}

ucred peer_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    status_after_failure("identify the peer on");
    peer.uid = static_cast<uid_t>(-1);
  }
  return peer;
}

SocketStatus send_packet(const Descriptor& socket, std::string_view bytes,
                         std::span<const Descriptor> descriptors) {
  if (bytes.size() > kPacketLimit || descriptors.size() > kMostDescriptors) {
    throw system_error(EMSGSIZE, "write to", kSocketName);
  }
  iovec payload{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{};
  message.msg_iov = &payload;
  message.msg_iovlen = 1;
  ControlBuffer control;
  if (!descriptors.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size() * sizeof(int));
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
    for (std::size_t i = 0; i < descriptors.size(); ++i) {
      const int fd = descriptors[i].get();
      std::memcpy(CMSG_DATA(header) + (i * sizeof fd), &fd, sizeof fd);
    }
  }
  const ssize_t sent =
      retry_on_signal([&] { return sendmsg(socket.get(), &message, MSG_NOSIGNAL); });
  return sent >= 0 ? SocketStatus::done : status_after_failure("write to");
}

SocketStatus receive_packet(const Descriptor& socket, Packet& packet) {
  packet = {};
  packet.bytes.resize(kPacketLimit);
  iovec payload{packet.bytes.data(), packet.bytes.size()};
  ControlBuffer control;
  msghdr message{};
  message.msg_iov = &payload;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = control.bytes.size();
  const auto receive = [&] { return recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC); };
  ssize_t count = retry_on_signal(receive);
  // A peer that closed without reading is reported first, and its last words come after that.
  if (count < 0 && errno == ECONNRESET) count = retry_on_signal(receive);
  if (count < 0) return status_after_failure("read from");
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      packet.descriptors.emplace_back(fd);
    }
  }
  packet.lost_descriptors = (message.msg_flags & MSG_CTRUNC) != 0;
  packet.bytes.resize(static_cast<std::size_t>(count));
  return count > 0 ? SocketStatus::done : SocketStatus::closed;
}

}  // namespace vramp::detail
