#include "hub/download.hpp"

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include <fcntl.h>
#include <unistd.h>

#include "hub/names.hpp"
#include "hub/progress.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune::hub {
namespace {

namespace fs = std::filesystem;

// -1 for a file that isn't there.
std::int64_t size_of(const Path& path) {
  std::error_code ignored;
  return static_cast<std::int64_t>(fs::file_size(path, ignored));
}

// A blob on its way. It outlasts the process, so that the next one can go on from it.
class PartialBlob final : public Sink {
 public:
  PartialBlob(const Path& blob, Progress& progress)
      : blob_(blob),
        path_(incomplete(blob)),
        descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)),
        progress_(progress) {
    if (descriptor_ < 0) fail();
    size_ = size_of(path_);
    progress_.add_found(size_);
  }
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob() override {
    close(descriptor_);
    if (size_ == 0) unlink(path_.c_str());
  }

  std::int64_t size() const override { return size_; }

  void append(std::string_view bytes) override {
    while (!bytes.empty()) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) fail();
      if (written <= 0) continue;
      bytes.remove_prefix(written);
      size_ += written;
      progress_.add_received(written);
    }
  }

  void clear() override {
    if (ftruncate(descriptor_, 0) != 0) fail();
    progress_.add_found(-size_);
    size_ = 0;
  }

  bool has_hash(const std::string& expected) const {
    constexpr std::size_t chunk = 16 << 20;
    const bool git = is_sha1(expected);
    Hash hash(git ? Hash::Kind::sha1 : Hash::Kind::sha256);
    if (git) hash.add(fmt::format("blob {}{}", size_, '\0'));
    const MappedFile file(path_);
    for (std::size_t start = 0; start < file.bytes().size(); start += chunk) {
      const std::string_view part = file.bytes().substr(start, chunk);
      hash.add(part);
      file.release(part);
    }
    return hash.hex() == expected;
  }

  void commit() const {
    if (fsync(descriptor_) != 0) fail();
    fs::rename(path_, blob_);
  }

 private:
  [[noreturn]] void fail() const {
    throw Error("{}: can't write it: {}. HF_HOME moves the cache", path_.string(),
                last_system_error());
  }

  Path blob_;
  Path path_;
  int descriptor_;
  Progress& progress_;
  std::int64_t size_ = 0;
};

void fetch_blob(Client& client, const RemoteFile& file, const Path& blob, Progress& progress) {
  PartialBlob partial(blob, progress);
  client.download(file, partial);
  if (!partial.has_hash(file.hash)) {
    log::warn("{}/{} arrived damaged; downloading it again", client.repository(), file.path);
    partial.clear();
    client.download(file, partial);
    if (!partial.has_hash(file.hash)) {
      partial.clear();
      throw Error("{}/{}: its content doesn't match its hash, {}; check HF_ENDPOINT and any proxy",
                  client.repository(), file.path, file.hash);
    }
  }
  partial.commit();
}

void check_room(const Cache& cache, const std::vector<RemoteFile>& files,
                std::string_view subject) {
  std::int64_t needed = 0;
  for (const RemoteFile& file : files) {
    const Path blob = cache.blob(file);
    needed += file.size - std::max({size_of(blob), size_of(incomplete(blob)), std::int64_t{0}});
  }
  const Path folder = cache.blob(files.front()).parent_path();
  if (const std::int64_t available = free_disk(folder); needed > available) {
    throw Error("{} needs {}, but {} has {} free; make room, or move the cache with HF_HOME",
                subject, human_bytes(needed), folder.string(), human_bytes(available));
  }
}

}  // namespace

void fetch_files(Client& client, const Cache& cache, const std::string& commit,
                 const std::vector<std::string>& paths, bool shows_progress) {
  std::vector<RemoteFile> files;
  std::int64_t total_bytes = 0;
  for (const std::string& path : paths) {
    if (fs::exists(cache.snapshot(commit) / path)) continue;
    files.push_back(client.describe(commit, path));
    total_bytes += files.back().size;
  }
  if (files.empty()) return;
  fs::create_directories(cache.blob(files.front()).parent_path());
  check_room(cache, files, client.repository());

  Progress progress(client.repository(), total_bytes, shows_progress);
  for (const RemoteFile& file : files) {
    const FileLock lock(cache.lock(file), file.path);
    const bool found = cache.holds(file) || size_of(cache.blob(file)) == file.size;
    if (found) {
      progress.add_found(file.size);
    } else {
      fetch_blob(client, file, cache.blob(file), progress);
    }
    cache.link(file, /*is_new=*/!found);
  }
  progress.finish();
}

}  // namespace ftune::hub
