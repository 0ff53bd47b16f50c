#pragma once

#include <cstdint>

#include "remote/requests.hpp"

namespace vramp::detail {

/// One version of a file on a web server or in S3. Thread-safe.
class RemoteFile {
 public:
  /// Asks the server for the file's start and size. Throws Error, (not_found) among others.
  explicit RemoteFile(const std::string& url);

  /// As it may be shown.
  [[nodiscard]] const std::string& name() const noexcept { return requester_.name(); }
  [[nodiscard]] std::uint64_t size() const noexcept { return bytes_; }

  /// Equal for the same version of the same file. It has the address's secrets, so only a hash of
  /// it may be kept. It differs at each call if the server gives neither an ETag nor a date.
  [[nodiscard]] std::string identity() const;

  /// If not, each read gets all that comes before its offset too.
  [[nodiscard]] bool has_ranges() const noexcept { return has_ranges_; }

  /// Gives `take` those bytes in order, each once. Throws Error (file_changed) if the server has
  /// another version by now.
  void read(HttpClient& client, std::uint64_t offset, std::uint64_t bytes,
            const std::function<void(std::string_view)>& take, const Deadline& deadline) const;
  [[nodiscard]] std::string read_text(std::uint64_t offset, std::size_t bytes) const;

 private:
  Requester requester_;
  std::string start_;
  std::uint64_t bytes_ = 0;
  std::string version_;
  bool has_ranges_ = false;
};

}  // namespace vramp::detail
