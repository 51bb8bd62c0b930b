// One HTTP exchange at a time, over connections that are kept. It follows no redirects.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace ftune::hub {

struct Response {
  int status = 0;                              // 0 if the server never answered.
  std::map<std::string, std::string> headers;  // By name in lower case.
  std::string body;                            // Unless the request's `receive` took it.
  std::string redirect;                        // The absolute address that a 3xx points to.
  std::string failure;                         // Why the exchange broke off, if it did.
  bool failure_may_pass = false;

  bool succeeded() const { return failure.empty() && status / 100 == 2; }
  // Empty if there is no such header.
  std::string header(const std::string& name) const;
};

struct Request {
  std::string url;
  bool headers_only = false;
  std::vector<std::string> headers;  // As in "Range: bytes=5-".
  std::chrono::seconds silence_limit{0};
  std::chrono::seconds time_limit{0};  // For the whole exchange; 0 means none.
  // Takes the body of a 2xx response as it arrives. What it throws, `send` throws.
  std::function<void(int status, std::string_view bytes)> receive;
};

class Http {
 public:
  // `certificates` is a file of trusted authorities, or empty for the system's.
  explicit Http(std::string certificates);

  Response send(const Request& request);

 private:
  std::string certificates_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

// Whether two addresses have the same scheme, host and port.
bool same_origin(const std::string& first, const std::string& second);

}  // namespace ftune::hub
