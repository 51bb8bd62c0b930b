#include "hub/cache.hpp"

#include <cerrno>
#include <filesystem>
#include <sstream>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hub/names.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune::hub {
namespace {

namespace fs = std::filesystem;

std::string folder_name(std::string_view repository, RepositoryKind kind) {
  std::string name =
      fmt::format("{}--{}", kind == RepositoryKind::model ? "models" : "datasets", repository);
  if (const std::size_t slash = name.find('/'); slash != std::string::npos) {
    name.replace(slash, 1, "--");
  }
  return name;
}

bool is_named(int descriptor, const Path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

Cache::Cache(const Path& root, std::string_view repository, RepositoryKind kind)
    : folder_(root / folder_name(repository, kind)), locks_(root / ".locks" / folder_.filename()) {}

std::optional<Listing> Cache::list(const std::string& revision) const {
  Listing listing{.commit = commit_of(revision)};
  const Path folder = snapshot(listing.commit);
  if (!is_sha1(listing.commit) || !fs::is_directory(folder)) return std::nullopt;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) listing.files.insert(entry.path().lexically_relative(folder));
  }
  return listing;
}

std::optional<Listing> Cache::recall_listing(const std::string& revision) const {
  Listing listing{.commit = commit_of(revision)};
  const Path file = folder_ / "ftune-listings" / listing.commit;
  if (!is_sha1(listing.commit) || !fs::is_regular_file(file)) return std::nullopt;
  std::istringstream names(read_file(file));
  for (std::string name; std::getline(names, name, '\0');) {
    if (stays_inside(name)) listing.files.insert(name);
  }
  return listing;
}

void Cache::keep_listing(const Listing& listing) const {
  const Path file = folder_ / "ftune-listings" / listing.commit;
  if (fs::exists(file)) return;
  std::string names;
  for (const std::string& name : listing.files) names += name + '\0';
  fs::create_directories(file.parent_path());
  write_file(file, names);
}

bool Cache::holds(const RemoteFile& file) const {
  return fs::exists(snapshot(file.commit) / file.path);
}

void Cache::link(const RemoteFile& file, bool is_new) const {
  if (holds(file)) return;
  const Path name = snapshot(file.commit) / file.path;
  fs::create_directories(name.parent_path());
  fs::remove(name);  // A link to a blob that was deleted.
  std::error_code refused;
  fs::create_symlink(blob(file).lexically_relative(name.parent_path()), name, refused);
  if (!refused) return;
  const Path content = is_new ? blob(file) : incomplete(blob(file));
  if (!is_new) fs::copy_file(blob(file), content, fs::copy_options::overwrite_existing);
  fs::rename(content, name);
}

void Cache::remember(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;  // So that a read-only cache works.
  const Path ref = folder_ / "refs" / revision;
  fs::create_directories(ref.parent_path());
  write_file(ref, commit);  // With no newline, which huggingface_hub would take as part of it.
}

std::string Cache::commit_of(const std::string& revision) const {
  if (is_sha1(revision)) return revision;
  const Path ref = folder_ / "refs" / revision;
  return fs::is_regular_file(ref) ? std::string(trim(read_file(ref))) : "";
}

FileLock::FileLock(const Path& path, std::string_view subject) {
  fs::create_directories(path.parent_path());
  while (true) {
    descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (descriptor_ < 0) throw Error("{}: can't write it: {}", path.string(), last_system_error());
    // On a file system without locks we go on, with the hash check as the only guard.
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      log::info("Waiting for another process that is downloading {}", subject);
      while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
      }
    }
    // Python's filelock may delete the file as it lets go, and a lock on that excludes nobody.
    if (is_named(descriptor_, path)) return;
    close(descriptor_);
  }
}

FileLock::~FileLock() { close(descriptor_); }

}  // namespace ftune::hub
