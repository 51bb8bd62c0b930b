#include "hub/http.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>
#include <optional>
#include <utility>

#include <curl/curl.h>

#include "hub/names.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::hub {
namespace {

struct Exchange {
  const Request& request;
  CURL* handle;
  Response response;
  std::exception_ptr thrown;

  int status() const {
    long code = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &code);
    return static_cast<int>(code);
  }

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) response.headers.clear();  // Those before were a proxy's.
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) return;
    std::string name(line.substr(0, colon));
    std::ranges::transform(name, name.begin(), [](unsigned char letter) {
      return static_cast<char>(std::tolower(letter));
    });
    response.headers[name] = trim(line.substr(colon + 1));
  }

  void take_body(std::string_view bytes) {
    constexpr std::size_t largest_body = 64 << 20;
    if (request.receive && status() / 100 == 2) return request.receive(status(), bytes);
    response.body += bytes;
    if (response.body.size() > largest_body) {
      throw Error("the server's answer is too long to be the Hub's; check HF_ENDPOINT");
    }
  }
};

// An exception must not unwind through libcurl, so it is kept and the transfer is stopped.
template <void (Exchange::*take)(std::string_view)>
std::size_t callback(char* bytes, std::size_t /*one*/, std::size_t count, void* context) {
  auto& exchange = *static_cast<Exchange*>(context);
  try {
    (exchange.*take)({bytes, count});
    return count;
  } catch (...) {
    exchange.thrown = std::current_exception();
    return 0;
  }
}

CURL* new_handle() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* handle = started == CURLE_OK ? curl_easy_init() : nullptr;
  if (handle == nullptr) throw Error("libcurl can't start");
  return handle;
}

void set_limits(CURL* handle, const Request& request) {
  constexpr std::chrono::seconds longest_connect(15);
  const auto seconds = [](std::chrono::seconds time) { return static_cast<long>(time.count()); };
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, seconds(longest_connect));
  curl_easy_setopt(handle, CURLOPT_TIMEOUT, seconds(request.time_limit));
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, seconds(request.silence_limit));
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
  curl_easy_setopt(handle, CURLOPT_QUICK_EXIT, 1L);  // Don't wait for a name server that is down.
#endif
}

void explain_failure(Response& response, CURLcode code, const char* detail) {
  response.failure = *detail != '\0' ? detail : curl_easy_strerror(code);
  const bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  if (untrusted) response.failure += " (SSL_CERT_FILE names the authorities to trust)";
  response.failure_may_pass = !untrusted && code != CURLE_URL_MALFORMAT;
}

std::optional<std::string> origin_of(const std::string& address) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  if (curl_url_set(url.get(), CURLUPART_URL, address.c_str(), 0) != CURLUE_OK) return std::nullopt;
  std::string origin;
  for (const CURLUPart part : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* text = nullptr;
    if (curl_url_get(url.get(), part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return std::nullopt;
    origin.append(text).append(" ");
    curl_free(text);
  }
  return origin;
}

}  // namespace

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Http::Http(std::string certificates)
    : certificates_(std::move(certificates)), handle_(new_handle(), curl_easy_cleanup) {}

Response Http::send(const Request& request) {
  if (!request.url.starts_with("https://") && !request.url.starts_with("http://")) {
    return {.failure = "it points to an address that is not HTTP"};
  }
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  for (const std::string& line : request.headers) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  }
  CURL* handle = handle_.get();
  Exchange exchange{.request = request, .handle = handle};
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_easy_setopt(handle, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(handle, CURLOPT_NOBODY, request.headers_only ? 1L : 0L);
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "ftune");
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, &callback<&Exchange::take_header>);
  curl_easy_setopt(handle, CURLOPT_HEADERDATA, &exchange);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, &callback<&Exchange::take_body>);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &exchange);
  if (!certificates_.empty()) curl_easy_setopt(handle, CURLOPT_CAINFO, certificates_.c_str());
  set_limits(handle, request);

  const CURLcode code = curl_easy_perform(handle);
  Response& response = exchange.response;
  response.status = exchange.status();
  const char* redirect = nullptr;
  curl_easy_getinfo(handle, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) response.redirect = redirect;
  if (code != CURLE_OK) explain_failure(response, code, detail.data());
  curl_easy_reset(handle);  // Forgets the pointers above, and keeps the connection.
  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  return std::move(response);
}

bool same_origin(const std::string& first, const std::string& second) {
  const auto origin = origin_of(first);
  return origin && origin == origin_of(second);
}

}  // namespace ftune::hub
