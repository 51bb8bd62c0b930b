// One repository's part of the cache that is shared with Hugging Face's libraries:
//
//   models--OWNER--NAME/blobs/HASH               content
//   models--OWNER--NAME/snapshots/COMMIT/PATH    a relative link to a blob, or else the content
//   models--OWNER--NAME/refs/REVISION            the commit that a branch or tag was last seen at
//   .locks/models--OWNER--NAME/HASH.lock         held while a blob is written
//
// A data set's folder starts with datasets--, and also has ftune-listings/COMMIT.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "hub/client.hpp"
#include "support/files.hpp"

namespace ftune::hub {

// Where a blob is until it is whole. Only the holder of its lock writes there.
inline Path incomplete(const Path& blob) { return blob.string() + ".incomplete"; }

class Cache {
 public:
  Cache(const Path& root, std::string_view repository, RepositoryKind kind = RepositoryKind::model);

  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  Path blob(const RemoteFile& file) const { return folder_ / "blobs" / file.hash; }
  Path lock(const RemoteFile& file) const { return locks_ / (file.hash + ".lock"); }

  // The files that are here of the commit that `revision` last stood for; maybe not all it has.
  std::optional<Listing> list(const std::string& revision) const;

  // All the files of that commit, if `keep_listing` was told of them.
  std::optional<Listing> recall_listing(const std::string& revision) const;
  void keep_listing(const Listing& listing) const;

  // Whether its snapshot has it.
  bool holds(const RemoteFile& file) const;
  // Puts a file whose blob is here into its snapshot. As in huggingface_hub, on a file system
  // without symbolic links a new blob is moved there, and one that others may know of is copied.
  void link(const RemoteFile& file, bool is_new) const;
  void remember(const std::string& revision, const std::string& commit) const;

 private:
  std::string commit_of(const std::string& revision) const;

  Path folder_;
  Path locks_;
};

// Waits until no other process holds the lock file, and holds it while it lives.
class FileLock {
 public:
  FileLock(const Path& path, std::string_view subject);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

 private:
  int descriptor_ = -1;
};

}  // namespace ftune::hub
