#pragma once

#include <cstdint>
#include <istream>
#include <string>
#include <vector>

namespace vramp::detail {

/// The addresses are in hexadecimal, as the kernel prints them.
struct TcpSocket {
  std::string local_address;
  std::uint32_t local_port = 0;
  std::string remote_address;
  bool is_listening = false;
  std::uint64_t inode = 0;
};

/// `table` is the text of /proc/net/tcp or tcp6.
std::vector<TcpSocket> parse_tcp_sockets(std::istream& table);

}  // namespace vramp::detail
