#include "remote/requests.hpp"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "remote/url.hpp"

namespace vramp::detail {
namespace {

using namespace std::chrono_literals;

constexpr int kMostTries = 6;
constexpr int kMostThrottledTries = 10;  // Their pauses add up to about half a minute.
constexpr const char* kEmptyBodyHash =
    "x-amz-content-sha256: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

std::pair<std::string, std::string> bucket_and_key(const std::string& url) {
  const std::string rest = url.substr(std::string_view("s3://").size());
  const std::size_t slash = std::min(rest.find('/'), rest.size());
  return {rest.substr(0, slash), rest.substr(std::min(slash + 1, rest.size()))};
}

/// S3's answers are flat, and their keys are asked for in percent-encoding.
std::vector<std::string> xml_elements(std::string_view xml, std::string_view tag) {
  std::vector<std::string> contents;
  const std::string opening = text("<{}>", tag);
  for (std::size_t at = xml.find(opening); at != std::string_view::npos;
       at = xml.find(opening, at)) {
    at += opening.size();
    std::string& content = contents.emplace_back(xml.substr(at, xml.find('<', at) - at));
    for (std::size_t amp = 0; (amp = content.find("&amp;", amp)) != std::string::npos; ++amp)
      content.replace(amp, 5, "&");
  }
  return contents;
}

bool is_throttled(const HttpResponse& response) {
  return response.status == 429 || response.status == 503;
}

bool is_passing(const HttpResponse& response) {
  constexpr std::array<long, 6> kBusy{408, 429, 500, 502, 503, 504};
  return response.may_pass || std::ranges::find(kBusy, response.status) != kBusy.end();
}

/// The pauses differ, so that the connections that were throttled together do not return together.
void pause_before_try(int failures, const HttpResponse& response, const Deadline& deadline) {
  const std::chrono::seconds asked(
      std::strtol(response.header("retry-after").c_str(), nullptr, 10));
  const auto usual = 50ms * (1U << static_cast<unsigned>(failures));
  const auto end = Deadline::Clock::now() +
                   std::clamp<std::chrono::milliseconds>(asked, usual, 60s) +
                   (usual * (unpredictable_number() % 100) / 200);
  for (; Deadline::Clock::now() < end; std::this_thread::sleep_for(10ms))
    deadline.check("the server");
}

}  // namespace

Requester::Requester(std::string url, std::string query)
    : url_(std::move(url)), query_(std::move(query)), name_(public_url(url_)) {
  if (url_.starts_with("s3://")) aws_ = AwsSettings::read();
}

HttpRequest Requester::request() const {
  if (!aws_) return {url_};
  const auto [bucket, key] = bucket_and_key(name_);
  std::string endpoint = aws_->endpoint;
  if (endpoint.ends_with('/')) endpoint.pop_back();
  // A bucket with a dot does not match the certificate of a host of its own.
  const bool has_own_host = endpoint.empty() && bucket.find('.') == std::string::npos;
  if (endpoint.empty())
    endpoint =
        text("https://{}s3.{}.amazonaws.com", has_own_host ? percent_encoded(bucket) + '.' : "",
             percent_encoded(aws_->region));
  HttpRequest made{text("{}/{}{}", endpoint, has_own_host ? "" : percent_encoded(bucket) + '/',
                        query_.empty() ? percent_encoded(key, "/") : '?' + query_)};
  if (aws_->key_id.empty()) return made;
  made.signing = {aws_->region, aws_->key_id, aws_->secret};
  made.headers = {kEmptyBodyHash};
  if (!aws_->session_token.empty())
    made.headers.push_back("x-amz-security-token: " + aws_->session_token);
  return made;
}

HttpResponse Requester::get(HttpClient& client, const std::function<std::string()>& range,
                            const HttpClient::Sink& sink, const Deadline& deadline) {
  std::string last_range;
  for (int failures = 0;; ++failures) {
    // A try that got further does not count.
    if (std::string next = range(); next != std::exchange(last_range, next)) failures = 0;
    HttpResponse response = client.get(request(), last_range, sink, deadline);
    if (response.trouble.empty() && (response.status / 100 == 2 || response.status == 416))
      return response;
    const std::string region = response.header("x-amz-bucket-region");
    const bool has_moved = aws_ && !region.empty() && region != std::exchange(aws_->region, region);
    const int most_tries = is_throttled(response) ? kMostThrottledTries : kMostTries;
    if (failures + 1 >= most_tries || !(has_moved || is_passing(response))) fail(response);
    if (!has_moved) pause_before_try(failures, response, deadline);
  }
}

// An error page may repeat the request's key, so only its code is shown.
void Requester::fail(const HttpResponse& response) const {
  const std::vector<std::string> codes = xml_elements(response.error_page, "Code");
  const std::string cause =
      !response.trouble.empty()
          ? response.trouble
          : text("the server answers {}{}", response.status,
                 codes.empty() ? "" : text(" ({})", printable(codes.front().substr(0, 64))));
  const std::string message = text("cannot read {}: {}", quote(name_), cause);
  if (response.status == 404) throw Error(Errc::not_found, name_, message);
  if (response.status != 401 && response.status != 403)
    throw Error(std::make_error_code(std::errc::io_error), name_, message,
                is_throttled(response) ? "It is busy. Try again later." : "");
  const char* advice = "Check that you have access to it.";
  if (aws_ && aws_->key_id.empty())
    advice =
        "No AWS keys were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.";
  throw Error(std::make_error_code(std::errc::permission_denied), name_, message, advice);
}

std::vector<std::string> list_s3_folder(const std::string& url) {
  const std::string prefix = bucket_and_key(url).second;
  std::vector<std::string> names;
  HttpClient client;
  for (std::string continuation;;) {
    std::string page;
    Requester(url, text("{}delimiter=%2F&encoding-type=url&list-type=2&prefix={}", continuation,
                        percent_encoded(prefix)))
        .get(
            client,
            [&] {
              page.clear();
              return "";
            },
            [&](const HttpResponse& /*so_far*/, std::string_view bytes) {
              page += bytes;
              return true;
            },
            {});
    for (const std::string& encoded : xml_elements(page, "Key")) {
      if (const std::string key = percent_decoded(encoded); key.starts_with(prefix))
        names.push_back(key.substr(prefix.size()));
    }
    const std::vector<std::string> tokens = xml_elements(page, "NextContinuationToken");
    if (tokens.empty() || tokens.front().empty()) return names;
    continuation = text("continuation-token={}&", percent_encoded(tokens.front()));
  }
}

}  // namespace vramp::detail
