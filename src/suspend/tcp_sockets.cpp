#include "suspend/tcp_sockets.hpp"

#include <algorithm>
#include <array>
#include <sstream>

namespace vramp::detail {

std::vector<TcpSocket> parse_tcp_sockets(std::istream& table) {
  std::vector<TcpSocket> sockets;
  for (std::string line; std::getline(table, line);) {
    std::ranges::replace(line, ':', ' ');
    std::istringstream fields(line);
    std::array<std::string, 14> words;
    for (std::string& word : words) fields >> word;
    if (!fields) continue;  // The heading has fewer words.
    sockets.push_back({words[1], static_cast<std::uint32_t>(std::stoul(words[2], nullptr, 16)),
                       words[3], words[5] == "0A", std::stoull(words[13])});
  }
  return sockets;
}

}  // namespace vramp::detail
