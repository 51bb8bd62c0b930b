// One repository on the Hub. Requests are retried; a refusal throws InputError with the mend, and
// any other failure throws Error.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "hub/http.hpp"
#include "hub/settings.hpp"

namespace ftune::hub {

// A commit and the paths of its files, all safe to join to a folder.
struct Listing {
  std::string commit;
  std::set<std::string> files;
};

struct RemoteFile {
  std::string commit;
  std::string path;
  std::string hash;  // The content's SHA-256, or git's SHA-1 of it as a blob.
  std::int64_t size;
};

// Where a download goes, and from where it goes on after a break.
class Sink {
 public:
  virtual ~Sink() = default;
  virtual std::int64_t size() const = 0;
  virtual void append(std::string_view bytes) = 0;
  virtual void clear() = 0;
};

enum class RepositoryKind { model, dataset };
enum class Patience { one_quick_try, retry };

class Client {
 public:
  Client(Settings settings, std::string repository, RepositoryKind kind = RepositoryKind::model);

  const std::string& repository() const { return repository_; }

  Listing list(const std::string& revision, Patience patience);
  RemoteFile describe(const std::string& commit, const std::string& path);
  // Adds to `sink` what it lacks of the file's length.
  void download(const RemoteFile& file, Sink& sink);

 private:
  void add_tree(Listing& listing, Request request, int retries);
  [[noreturn]] void fail_as_not_the_hub() const;
  std::string file_url(const std::string& commit, const std::string& path) const;
  Response follow(Request request);
  Response persist(const Request& request, int retries, std::string_view subject);
  std::string advise_on_token() const;
  [[noreturn]] void fail(const Response& response, std::string_view subject) const;

  Settings settings_;
  std::string repository_;
  bool is_model_;
  Http http_;
  bool token_was_refused_ = false;  // Then requests go without it.
};

}  // namespace ftune::hub
