#include "hub/client.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "hub/names.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune::hub {
namespace {

using std::chrono::seconds;

constexpr int most_retries = 5;

bool may_pass(const Response& response) {
  if (!response.failure.empty()) return response.failure_may_pass;
  const int status = response.status;
  return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

std::string reason(const Response& response) {
  if (!response.failure.empty()) return response.failure;
  const std::string message = response.header("x-error-message");
  return fmt::format("HTTP {}{}{}", response.status, message.empty() ? "" : ": ", message);
}

// What the server asks for, in Retry-After or in `RateLimit: "api";r=0;t=55`; else 1 s, rising
// to 8.
seconds pause_before(int retry, const Response& response) {
  constexpr std::int64_t longest = 300;
  auto asked = parse_count(response.header("retry-after"));
  const std::string limit = response.header("ratelimit");
  if (const std::size_t at = limit.find(";t="); response.status == 429 && at != std::string::npos) {
    const std::string rest = limit.substr(at + 3);
    asked = parse_count(rest.substr(0, rest.find_first_of(";,")));
  }
  return seconds(asked ? std::min(*asked, longest) : 1 << std::min(retry, 3));
}

void back_off(int retry, const Response& response, std::string_view subject) {
  const seconds pause = pause_before(retry, response);
  log::warn("{}: {}; trying again in {}s", subject, reason(response), pause.count());
  std::this_thread::sleep_for(pause);
}

std::optional<Listing> parse_listing(const std::string& body) {
  try {
    const Json answer = Json::parse(body);
    Listing listing{.commit = answer.at("sha").get<std::string>()};
    for (const Json& sibling : answer.at("siblings")) {
      auto path = sibling.at("rfilename").get<std::string>();
      if (stays_inside(path)) listing.files.insert(std::move(path));
    }
    if (!is_sha1(listing.commit)) return std::nullopt;
    return listing;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

// The query of the address that `Link: <...?cursor=a>; rel="next"` gives; empty on the last page.
// A mirror may leave the Hub's own host in it, so the rest of the address is not used.
std::string next_page(const Response& response) {
  const std::string links = response.header("link");
  const std::size_t next = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  if (next == std::string::npos) return "";
  const std::size_t end = links.rfind('>', next);
  const std::size_t query = links.find('?', links.rfind('<', end));
  return query < end ? links.substr(query, end - query) : links;
}

// The Hub describes a large file on the redirect to its store, whose own tag is something else.
bool describes_file(const Response& response) {
  return response.headers.contains("x-linked-etag") && response.headers.contains("x-linked-size");
}

}  // namespace

Client::Client(Settings settings, std::string repository, RepositoryKind kind)
    : settings_(std::move(settings)),
      repository_(std::move(repository)),
      is_model_(kind == RepositoryKind::model),
      http_(settings_.certificates) {}

Listing Client::list(const std::string& revision, Patience patience) {
  const bool quick = patience == Patience::one_quick_try;
  const Request request{
      .url = fmt::format("{}/api/{}/{}/revision/{}", settings_.endpoint,
                         is_model_ ? "models" : "datasets", repository_, percent_encode(revision)),
      .silence_limit = settings_.metadata_timeout,
      .time_limit = seconds(quick ? 2 : 0)};
  const int retries = quick ? 0 : most_retries;
  const Response response = persist(request, retries, repository_);
  if (response.header("x-error-code") == "RevisionNotFound") {
    throw InputError("{} has no branch, tag or commit \"{}\"; check {}.revision", repository_,
                     revision, is_model_ ? "model" : "dataset");
  }
  if (!response.succeeded()) fail(response, repository_);
  std::optional<Listing> listing = parse_listing(response.body);
  if (!listing) fail_as_not_the_hub();
  if (!is_model_) add_tree(*listing, request, retries);
  return *std::move(listing);
}

// A revision's own list of files may be cut short. A model's index would show that, but nothing
// would show that a data set's shard is missing.
void Client::add_tree(Listing& listing, Request request, int retries) {
  constexpr std::size_t surely_whole = 1000;
  std::set<std::string> asked;
  for (std::string query = "?recursive=true"; !query.empty();) {
    if (!query.starts_with('?') || !asked.insert(query).second) fail_as_not_the_hub();
    request.url = fmt::format("{}/api/datasets/{}/tree/{}{}", settings_.endpoint, repository_,
                              listing.commit, query);
    const Response page = persist(request, retries, repository_);
    // Some mirrors have no trees.
    if (page.status == 404 && asked.size() == 1 && listing.files.size() < surely_whole) return;
    if (!page.succeeded()) fail(page, repository_ + "'s list of files");
    try {
      for (const Json& entry : Json::parse(page.body)) {
        auto path = entry.at("path").get<std::string>();
        if (entry.at("type") == "file" && stays_inside(path)) listing.files.insert(std::move(path));
      }
    } catch (const Json::exception&) {
      fail_as_not_the_hub();
    }
    query = next_page(page);
  }
}

void Client::fail_as_not_the_hub() const {
  throw Error("{}: {} didn't answer as the Hub does; check HF_ENDPOINT and any proxy", repository_,
              settings_.endpoint);
}

RemoteFile Client::describe(const std::string& commit, const std::string& path) {
  const std::string subject = fmt::format("{}/{}", repository_, path);
  const Response response = persist({.url = file_url(commit, path),
                                     .headers_only = true,
                                     .silence_limit = settings_.metadata_timeout},
                                    most_retries, subject);
  const bool linked = !response.redirect.empty() && describes_file(response);
  if (!linked && !response.succeeded()) fail(response, subject);
  const auto either = [&](const std::string& first, const std::string& second) {
    return response.header(response.headers.contains(first) ? first : second);
  };
  const std::string tag = either("x-linked-etag", "etag");
  const std::string hash(trim(std::string_view(tag).substr(tag.starts_with("W/") ? 2 : 0), "\""));
  const auto size = parse_count(either("x-linked-size", "content-length"));
  if (!size || !(is_sha1(hash) || is_sha256(hash))) {
    throw Error("{}: {} gave no hash and size to check it by; check HF_ENDPOINT and any proxy",
                subject, settings_.endpoint);
  }
  return {.commit = commit, .path = path, .hash = hash, .size = *size};
}

void Client::download(const RemoteFile& file, Sink& sink) {
  const std::string subject = fmt::format("{}/{}", repository_, file.path);
  std::int64_t furthest = sink.size();
  for (int retry = 0; sink.size() < file.size; ++retry) {
    // Asking the Hub each time, not the store, renews a signed address that has expired.
    Request request{.url = file_url(file.commit, file.path),
                    .silence_limit = settings_.download_timeout};
    if (sink.size() > 0) request.headers = {fmt::format("Range: bytes={}-", sink.size())};
    request.receive = [&, first = true](int status, std::string_view bytes) mutable {
      if (std::exchange(first, false) && status != 206) sink.clear();  // It ignored the range.
      if (sink.size() + std::ssize(bytes) > file.size) {
        sink.clear();
        throw Error("{}: the server sent more than the {} bytes it announced; try again later",
                    subject, file.size);
      }
      sink.append(bytes);
    };
    Response response = follow(request);
    if (sink.size() == file.size) return;
    if (response.succeeded()) response = {.failure = "it ended early", .failure_may_pass = true};
    if (sink.size() > furthest) retry = 0;  // A poor connection still gets there in the end.
    furthest = std::max(furthest, sink.size());
    if (!may_pass(response) || retry == most_retries) fail(response, subject);
    back_off(retry, response, subject);
  }
}

std::string Client::file_url(const std::string& commit, const std::string& path) const {
  return fmt::format("{}/{}{}/resolve/{}/{}", settings_.endpoint, is_model_ ? "" : "datasets/",
                     repository_, commit, percent_encode(path, "/"));
}

Response Client::follow(Request request) {
  constexpr int most_redirects = 10;
  request.headers.emplace_back("Accept-Encoding: identity");
  for (int hop = 0; hop <= most_redirects; ++hop) {
    Request sent = request;
    const bool logs_in = !settings_.token.empty() && !token_was_refused_ &&
                         same_origin(request.url, settings_.endpoint);
    if (logs_in) sent.headers.push_back("Authorization: Bearer " + settings_.token);
    Response response = http_.send(sent);
    if (logs_in && response.status == 401) {  // Even for what anyone may read.
      token_was_refused_ = true;
      response = http_.send(request);
    }
    if (response.redirect.empty() || (request.headers_only && describes_file(response))) {
      return response;
    }
    request.url = response.redirect;
  }
  return {.failure = "too many redirects"};
}

Response Client::persist(const Request& request, int retries, std::string_view subject) {
  constexpr int retries_unanswered = 2;  // A network that is down is not worth a long wait.
  for (int retry = 0;; ++retry) {
    Response response = follow(request);
    const bool unreachable = response.status == 0 && retry >= retries_unanswered;
    if (!may_pass(response) || retry == retries || unreachable) return response;
    back_off(retry, response, subject);
  }
}

std::string Client::advise_on_token() const {
  if (settings_.token.empty()) return "set HF_TOKEN or run `hf auth login`";
  if (!token_was_refused_)
    return fmt::format("check that the token in {} may read it", settings_.token_source);
  return fmt::format(
      "renew your login, since the Hub refuses the token in {}: put one from {}/settings/tokens "
      "in its place",
      settings_.token_source, settings_.endpoint);
}

void Client::fail(const Response& response, std::string_view subject) const {
  const std::string code = response.header("x-error-code");
  const std::string token_advice = advise_on_token();
  if (code == "GatedRepo") {
    throw InputError("{} is gated: ask for access at {}/{}{}, then {}", repository_,
                     settings_.endpoint, is_model_ ? "" : "datasets/", repository_, token_advice);
  }
  const bool refused = response.status == 401 || response.status == 403 || response.status == 404;
  if (refused && subject == repository_) {
    throw InputError(
        "{0} is not a folder, and {1} shows no such {4} (HTTP {2}). Check the spelling; if the "
        "{4} is private, {3}",
        repository_, settings_.endpoint, response.status, token_advice,
        is_model_ ? "model" : "data set");
  }
  if (refused) {
    throw InputError("{}: {} won't give this file ({}); if access is limited, {}", subject,
                     settings_.endpoint, reason(response), token_advice);
  }
  throw Error("{}: can't fetch it from {}: {}. Check the connection and run again", subject,
              settings_.endpoint, reason(response));
}

}  // namespace ftune::hub
