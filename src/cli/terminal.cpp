#include "cli/terminal.hpp"

#include <nlohmann/json.hpp>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>

#include "base/descriptor.hpp"
#include "base/text.hpp"

namespace vramp::cli {
namespace {

using detail::text;

std::atomic<bool> interrupted{false};

std::size_t count_letters(std::string_view utf8) {
  return static_cast<std::size_t>(std::count_if(utf8.begin(), utf8.end(), [](char byte) {
    return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80;
  }));
}

}  // namespace

void print(std::string_view output) {
  detail::write_all(STDOUT_FILENO, detail::bytes_of(output), "standard output");
}

void complain(const std::string& message) {
  std::fputs(detail::text("vramp: {}\n", message).c_str(), stderr);
}

void print_json(const Json& value) {
  print(value.dump(2, ' ', true, Json::error_handler_t::replace) + '\n');
}

void Table::add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = detail::printable(cell);
  rows_.push_back(std::move(cells));
}

void Table::print() const {
  constexpr std::size_t kWidest = 100;  // One long cell should not push out every other row.
  std::vector<std::size_t> widths(alignment_.size());
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      if (const auto width = count_letters(row[i]); width <= kWidest) {
        widths.at(i) = std::max(widths.at(i), width);
      }
    }
  }
  std::string output;
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - std::min(widths[i], count_letters(row[i])), ' ');
      output += (alignment_[i] == 'r' ? gap + row[i] : row[i] + gap) + "  ";
    }
    output.erase(output.find_last_not_of(' ') + 1);
    output += '\n';
  }
  cli::print(output);
}

std::string human_seconds(double seconds) {
  if (seconds >= 1) return text("{:.2f} s", seconds);
  return text("{:.{}f} ms", seconds * 1e3, seconds < 0.01 ? 2 : 0);
}

std::string human_rate(double bytes_per_second) {
  if (bytes_per_second >= 1e8)
    return text("{:.{}f} GB/s", bytes_per_second / 1e9, bytes_per_second < 1e10 ? 2 : 1);
  return text("{:.1f} MB/s", bytes_per_second / 1e6);
}

ProgressBar::~ProgressBar() {
  if (shown_) std::fputs("\r\033[K", stderr);
}

void ProgressBar::show(std::uint64_t done, std::uint64_t total) {
  winsize window{};
  if (total == 0 || ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0) return;  // Not a terminal.
  const std::size_t columns = window.ws_col > 0 ? window.ws_col : 80;
  const std::size_t width = std::clamp<std::size_t>(columns, 40, 74) - 34;
  const std::string line =
      text("[{:<{}}] {:3}%  {} of {}", std::string(width * done / total, '#'), width,
           100 * done / total, detail::human_bytes(done), detail::human_bytes(total));
  std::fputs(text("\r{}\033[K", line.substr(0, columns - 1)).c_str(), stderr);
  shown_ = true;
}

Deadline until_interrupted() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  return Deadline().or_when([] { return interrupted.load(); });
}

}  // namespace vramp::cli
