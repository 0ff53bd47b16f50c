#pragma once

#include <functional>

#include "remote/aws_settings.hpp"
#include "remote/http.hpp"

namespace vramp::detail {

/// Makes requests for one address, and repeats those that fail for a passing reason. Copies are
/// independent of each other.
class Requester {
 public:
  /// For S3, `query` goes to the bucket instead of the key. Its parameters are encoded, and sorted.
  explicit Requester(std::string url, std::string query = {});

  /// As it may be shown.
  [[nodiscard]] const std::string& name() const noexcept { return name_; }

  /// With its secrets.
  [[nodiscard]] const std::string& url() const noexcept { return url_; }

  /// `range` is asked before each try, so that a transfer can go on where it broke off. Returns the
  /// answer if it is a success, or has the status 416. Otherwise it throws Error.
  HttpResponse get(HttpClient& client, const std::function<std::string()>& range,
                   const HttpClient::Sink& sink, const Deadline& deadline);

 private:
  [[nodiscard]] HttpRequest request() const;
  [[noreturn]] void fail(const HttpResponse& response) const;

  std::string url_;
  std::string query_;
  std::string name_;
  std::optional<AwsSettings> aws_;
};

/// The names of the objects directly in an s3:// folder, whose address ends in a slash.
std::vector<std::string> list_s3_folder(const std::string& url);

}  // namespace vramp::detail
