#include "remote/http.hpp"

#include <curl/curl.h>
#include <dlfcn.h>

#include <algorithm>
#include <memory>

#include "base/failure.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

#define VRAMP_CURL_FUNCTIONS(X) \
  X(curl_global_init)           \
  X(curl_easy_init)             \
  X(curl_easy_cleanup)          \
  X(curl_easy_reset)            \
  X(curl_easy_setopt)           \
  X(curl_easy_perform)          \
  X(curl_easy_strerror)         \
  X(curl_slist_append)          \
  X(curl_slist_free_all)

/// libcurl is opened at its first use, so that vramp also runs without it.
struct Curl {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define VRAMP_DECLARE(name) decltype(&::name) name##_ = nullptr;
  VRAMP_CURL_FUNCTIONS(VRAMP_DECLARE)
#undef VRAMP_DECLARE

  Curl() {
    void* const library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      throw Error(Errc::refused, "libcurl", "reading from a URL needs libcurl, which is missing",
                  "Install it; the package of Debian and Ubuntu is libcurl4.");
    }
#define VRAMP_FIND(name) name##_ = reinterpret_cast<decltype(&::name)>(dlsym(library, #name));
    VRAMP_CURL_FUNCTIONS(VRAMP_FIND)
#undef VRAMP_FIND
    curl_global_init_(CURL_GLOBAL_DEFAULT);
  }
};

const Curl& curl() {
  static const Curl loaded;
  return loaded;
}

/// What libcurl's callbacks work on.
struct HttpTransfer {
  const HttpClient::Sink* sink;
  const Deadline* deadline;
  HttpResponse response{};
  std::exception_ptr failure{};
  bool has_enough = false;

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {  // Another answer begins, as after a redirect.
      response = {};
      response.status =
          std::strtol(std::string(line.substr(line.find(' ') + 1)).c_str(), nullptr, 10);
      return;
    }
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) return;
    if (std::string value = trimmed(line.substr(colon + 1)); !value.empty())
      response.headers[lower_case(line.substr(0, colon))] = std::move(value);
  }

  void take_body(std::string_view bytes) {
    if (response.status / 100 == 2) {
      has_enough = !(*sink)(response, bytes);
    } else if (response.error_page.size() < 4 * kKiB) {
      response.error_page += bytes;
    }
  }

  template <void (HttpTransfer::*Take)(std::string_view)>
  static std::size_t on_bytes(const char* bytes, std::size_t /*one*/, std::size_t count,
                              void* self) {
    auto& transfer = *static_cast<HttpTransfer*>(self);
    transfer.failure = failure_of([&] { (transfer.*Take)({bytes, count}); });
    return transfer.failure || transfer.has_enough ? 0 : count;
  }

  static int on_progress(void* self, curl_off_t /*total*/, curl_off_t /*done*/,
                         curl_off_t /*upload_total*/, curl_off_t /*uploaded*/) {
    auto& transfer = *static_cast<HttpTransfer*>(self);
    if (!transfer.failure)
      transfer.failure = failure_of([&] { transfer.deadline->check("the server"); });
    return transfer.failure ? 1 : 0;
  }
};

bool may_pass_by_itself(CURLcode code) {
  constexpr std::array kPassing{
      CURLE_COULDNT_CONNECT,   CURLE_PARTIAL_FILE, CURLE_OPERATION_TIMEDOUT,
      CURLE_GOT_NOTHING,       CURLE_SEND_ERROR,   CURLE_RECV_ERROR,
      CURLE_SSL_CONNECT_ERROR, CURLE_HTTP2,        CURLE_HTTP2_STREAM};
  return std::ranges::find(kPassing, code) != kPassing.end();
}

}  // namespace

HttpClient::HttpClient() : handle_(curl().curl_easy_init_(), curl().curl_easy_cleanup_) {
  if (handle_ == nullptr) throw Error(Errc::refused, "libcurl", "libcurl cannot start");
}

HttpResponse HttpClient::get(const HttpRequest& request, const std::string& range, const Sink& sink,
                             const Deadline& deadline) {
  const Curl& library = curl();
  const auto set = [&](CURLoption option, auto value) {
    return library.curl_easy_setopt_(handle_.get(), option, value) == CURLE_OK;
  };
  std::unique_ptr<curl_slist, decltype(library.curl_slist_free_all_)> headers(
      nullptr, library.curl_slist_free_all_);
  for (const std::string& header : request.headers)
    headers.reset(library.curl_slist_append_(headers.release(), header.c_str()));
  HttpTransfer transfer{&sink, &deadline};
  library.curl_easy_reset_(handle_.get());
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_RANGE, range.empty() ? nullptr : range.c_str());
  set(CURLOPT_USERAGENT, "vramp");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, static_cast<long>(512 * kKiB));
  set(CURLOPT_CONNECTTIMEOUT, 10L);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, 30L);
  set(CURLOPT_HEADERFUNCTION, &HttpTransfer::on_bytes<&HttpTransfer::take_header>);
  set(CURLOPT_WRITEFUNCTION, &HttpTransfer::on_bytes<&HttpTransfer::take_body>);
  set(CURLOPT_XFERINFOFUNCTION, &HttpTransfer::on_progress);
  for (const CURLoption data : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA})
    set(data, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  if (const auto certificates = certificates_setting()) set(CURLOPT_CAINFO, certificates->c_str());
  if (request.signing) {
    if (!set(CURLOPT_AWS_SIGV4, text("aws:amz:{}:s3", request.signing->region).c_str()))
      throw Error(Errc::refused, "libcurl", "signing for S3 needs libcurl 7.75 or later");
    set(CURLOPT_USERNAME, request.signing->key_id.c_str());
    set(CURLOPT_PASSWORD, request.signing->secret.c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
  } else {
    // The newer option for this, by name, needs libcurl 7.85.
    constexpr auto kRedirectProtocols = static_cast<CURLoption>(CURLOPTTYPE_LONG + 182);
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    set(kRedirectProtocols,
        long{CURLPROTO_HTTPS | (request.url.starts_with("https:") ? 0 : CURLPROTO_HTTP)});
  }
  const CURLcode code = library.curl_easy_perform_(handle_.get());
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code != CURLE_OK && !transfer.has_enough) {
    // libcurl's longer message may repeat the address, with its secrets.
    transfer.response.trouble = library.curl_easy_strerror_(code);
    transfer.response.may_pass = may_pass_by_itself(code);
  }
  return std::move(transfer.response);
}

}  // namespace vramp::detail
