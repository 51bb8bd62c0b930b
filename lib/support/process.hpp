// This process: its streams and signals, and the locks and folders that it holds.
#pragma once

#include <optional>

#include "support/descriptor.hpp"
#include "support/files.hpp"

namespace ftune {

// Opens /dev/null on any standard stream that is closed, so that no file takes its number and gets
// the log written into it.
void fill_closed_streams();

// From here on, SIGUSR1 asks for a save, and losing the terminal or the reader of the log doesn't
// end the process.
void outlive_terminal();

// While one of these lives, SIGTERM and SIGINT ask to stop instead of ending the process. A second
// SIGINT still ends it.
class StopRequests {
 public:
  StopRequests();
  StopRequests(const StopRequests&) = delete;
  StopRequests& operator=(const StopRequests&) = delete;
  ~StopRequests();

  std::optional<int> signal() const;
};

// Whether SIGUSR1 came since the last call.
bool take_save_request();

// Holds `file` locked against other processes. The lock ends with the process, however that ends.
class FileLock {
 public:
  // Nothing, if another process holds it.
  static std::optional<FileLock> try_lock(const Path& file);

 private:
  explicit FileLock(int descriptor) : descriptor_(descriptor) {}

  Descriptor descriptor_;
};

// A new folder, removed with this object, or after a kill by the next that is made beside it.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const Path& parent = std::filesystem::temp_directory_path());
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const Path& path() const { return path_; }

  // Those in `parent` whose process is gone.
  static void remove_abandoned(const Path& parent);

 private:
  Path path_;
  std::optional<FileLock> lock_;
};

}  // namespace ftune
