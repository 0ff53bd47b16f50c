#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "vramp/deadline.hpp"

namespace vramp::detail {

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers{};  ///< As "Name: value".

  /// For AWS's signature. A signed request follows no redirect.
  struct Signing {
    std::string region;
    std::string key_id;
    std::string secret;
  };
  std::optional<Signing> signing{};
};

struct HttpResponse {
  long status = 0;                             ///< 0 if there was no answer.
  std::map<std::string, std::string> headers;  ///< By their names in lower case.
  std::string error_page;                      ///< The start of the body, unless the status is 2xx.

  std::string trouble;    ///< Why the transfer broke off; empty if it did not.
  bool may_pass = false;  ///< Whether that is worth another try.

  [[nodiscard]] std::string header(const std::string& name) const {
    return headers.contains(name) ? headers.at(name) : "";
  }
};

/// One connection through libcurl, which stays open between requests. For one thread at a time.
class HttpClient {
 public:
  /// Takes the next bytes of a successful answer. It returns false to end the transfer, and what it
  /// throws comes out of get().
  using Sink = std::function<bool(const HttpResponse& so_far, std::string_view bytes)>;

  /// Throws Error (refused) if libcurl is not installed.
  HttpClient();
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;

  /// `range` is "FIRST-LAST", or empty for everything.
  HttpResponse get(const HttpRequest& request, const std::string& range, const Sink& sink,
                   const Deadline& deadline);

 private:
  std::shared_ptr<void> handle_;
};

}  // namespace vramp::detail
