#include "remote/remote_file.hpp"

#include <algorithm>

#include "base/random.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

/// Most headers and indexes fit, and so cost no second request.
constexpr std::size_t kFirstRequestBytes = 256 * kKiB;
constexpr long kPartialContent = 206;

std::optional<std::uint64_t> number_after(const std::string& words, std::string_view marker) {
  const std::size_t at = words.find(marker);
  if (at == std::string::npos ||
      std::isdigit(static_cast<unsigned char>(words[at + marker.size()])) == 0)
    return std::nullopt;
  return std::strtoull(&words[at + marker.size()], nullptr, 10);
}

// Content-Range reads "bytes FIRST-LAST/SIZE".
std::optional<std::uint64_t> size_in(const HttpResponse& response) {
  return response.status == 200 ? number_after(response.header("content-length"), "")
                                : number_after(response.header("content-range"), "/");
}

std::optional<std::uint64_t> first_offset_in(const HttpResponse& response) {
  return response.status == kPartialContent ? number_after(response.header("content-range"), " ")
                                            : 0;
}

std::string version_in(const HttpResponse& response) {
  return response.header(response.headers.contains("etag") ? "etag" : "last-modified");
}

}  // namespace

RemoteFile::RemoteFile(const std::string& url) : requester_(url) {
  HttpClient client;
  const HttpResponse response = requester_.get(
      client,
      [&] {
        start_.clear();
        return text("0-{}", kFirstRequestBytes - 1);
      },
      [&](const HttpResponse& /*so_far*/, std::string_view bytes) {
        start_ += bytes;
        return start_.size() <= kFirstRequestBytes;
      },
      {});
  const bool is_all_there =
      response.status != kPartialContent && start_.size() <= kFirstRequestBytes;
  const auto size = is_all_there ? start_.size() : size_in(response);
  if (!size) {
    throw Error(Errc::invalid_file, name(),
                text("the server does not say how large {} is", quote(name())),
                "Download it, and load the file.");
  }
  bytes_ = *size;
  version_ = version_in(response);
  // Without a version, nothing would show that two ranges are of different contents.
  has_ranges_ = response.status == kPartialContent && !version_.empty();
}

std::string RemoteFile::identity() const {
  return text("{} {} {}", bytes_,
              version_.empty() ? std::to_string(unpredictable_number()) : version_,
              requester_.url());
}

void RemoteFile::read(HttpClient& client, std::uint64_t offset, std::uint64_t bytes,
                      const std::function<void(std::string_view)>& take,
                      const Deadline& deadline) const {
  const auto changed = [&] {
    return Error(Errc::file_changed, name(),
                 text("{} changed while it was being read", quote(name())), "Load it again.");
  };
  const std::uint64_t end = offset + bytes;
  std::optional<std::uint64_t> position;  // Of the present answer, once it has begun.
  const auto range = [&] {
    position.reset();
    return text("{}-{}", offset, end - 1);
  };
  const auto sink = [&](const HttpResponse& response, std::string_view given) {
    if (!position) {
      position = first_offset_in(response);
      if (version_in(response) != version_ || size_in(response) != bytes_ || !position ||
          *position > offset)
        throw changed();
    }
    const std::uint64_t skipped =
        std::min<std::uint64_t>(offset - std::min(offset, *position), given.size());
    const std::string_view wanted = given.substr(skipped, end - offset);
    *position += given.size();
    offset += wanted.size();
    if (!wanted.empty()) take(wanted);
    return *position <= end;
  };
  // A server may answer with less of a range than was asked for.
  Requester requester = requester_;
  while (offset < end) {
    const std::uint64_t before = offset;
    requester.get(client, range, sink, deadline);
    if (offset == before) throw changed();
  }
}

std::string RemoteFile::read_text(std::uint64_t offset, std::size_t bytes) const {
  if (offset + bytes <= start_.size()) return start_.substr(offset, bytes);
  std::string found;
  HttpClient client;
  read(client, offset, bytes, [&](std::string_view more) { found += more; }, {});
  return found;
}

}  // namespace vramp::detail
