#pragma once

#include <sys/socket.h>

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.hpp"

// Unix sockets that carry packets with descriptors. No call here blocks.

namespace vramp::detail {

inline constexpr std::size_t kPacketLimit = 16384;

struct Packet {
  std::string bytes;
  std::vector<Descriptor> descriptors;

  /// The kernel drops the descriptors that would pass the receiver's limit.
  bool lost_descriptors = false;
};

enum class SocketStatus { done, would_block, closed };

/// `path` must not exist. One that begins with a null character is abstract.
Descriptor listen_at(const std::filesystem::path& path);

/// Empty if nobody listens there, or the listener's queue is full.
Descriptor connect_to(const std::filesystem::path& path);

/// Starts a thread that accepts connections for the rest of the process's life, which `listener`
/// must last too. Each one from this user or root gets a thread that calls `serve`, and logs what
/// that throws. `thread_name` has at most 15 characters.
void serve_own_user(const Descriptor& listener, const char* thread_name,
                    void (*serve)(const Descriptor& connection));

/// Who made the other end.
ucred peer_of(const Descriptor& socket);

SocketStatus send_packet(const Descriptor& socket, std::string_view bytes,
                         std::span<const Descriptor> descriptors);

/// A packet past kPacketLimit arrives cut short, so it fails to decode.
SocketStatus receive_packet(const Descriptor& socket, Packet& packet);

}  // namespace vramp::detail
