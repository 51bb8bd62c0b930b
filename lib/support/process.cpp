#include "support/process.hpp"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/error.hpp"

namespace ftune {
namespace {

constexpr std::string_view kTemporaryPrefix = "ftune-";
constexpr std::string_view kTemporaryMark = ".ftune-temporary";

std::atomic<int> stop_signal = 0;
std::atomic<bool> save_requested = false;

void handle(int signal, void (*handler)(int), unsigned flags = 0) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(flags | SA_RESTART);
  sigaction(signal, &action, nullptr);
}

}  // namespace

void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);  // Takes the lowest free number.
  }
}

void outlive_terminal() {
  handle(SIGUSR1, [](int /*signal*/) { save_requested = true; });
  // Without SIGXFSZ, a file that passes its size limit is an error like a full disk.
  for (const int signal : {SIGHUP, SIGPIPE, SIGTTOU, SIGXFSZ}) handle(signal, SIG_IGN);
}

StopRequests::StopRequests() {
  stop_signal = 0;
  const auto note = [](int signal) { stop_signal = signal; };
  handle(SIGTERM, note);
  handle(SIGINT, note, SA_RESETHAND);
}

StopRequests::~StopRequests() {
  handle(SIGTERM, SIG_DFL);
  handle(SIGINT, SIG_DFL);
}

std::optional<int> StopRequests::signal() const {
  return stop_signal != 0 ? std::optional(stop_signal.load()) : std::nullopt;
}

bool take_save_request() { return save_requested.exchange(false); }

std::optional<FileLock> FileLock::try_lock(const Path& file) {
  FileLock lock(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock.descriptor_.number() < 0)
    throw Error("{}: can't write it: {}", file.string(), last_system_error());
  // A file system that has no locks is no reason not to train.
  if (flock(lock.descriptor_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    return std::nullopt;
  return lock;
}

TemporaryFolder::TemporaryFolder(const Path& parent) {
  remove_abandoned(parent);
  std::string name = parent / fmt::format("{}XXXXXX", kTemporaryPrefix);
  if (mkdtemp(name.data()) == nullptr)
    throw Error("{}: can't create it: {}", name, last_system_error());
  path_ = name;
  // The mark gets its name once it is locked, so that no other process finds it free.
  lock_ = FileLock::try_lock(path_ / "lock");
  std::filesystem::rename(path_ / "lock", path_ / kTemporaryMark);
}

void TemporaryFolder::remove_abandoned(const Path& parent) {
  std::error_code ignored;
  for (const Path& folder : std::filesystem::directory_iterator(parent, ignored)) {
    if (!folder.filename().string().starts_with(kTemporaryPrefix)) continue;
    struct stat status{};
    if (lstat(folder.c_str(), &status) != 0 || status.st_uid != getuid()) continue;
    const Descriptor mark(open((folder / kTemporaryMark).c_str(), O_RDWR | O_CLOEXEC));
    if (mark.number() >= 0 && flock(mark.number(), LOCK_EX | LOCK_NB) == 0)
      std::filesystem::remove_all(folder, ignored);
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace ftune
