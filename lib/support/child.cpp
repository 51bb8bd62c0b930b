#include "support/child.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/error.hpp"
#include "support/files.hpp"
#include "support/stopwatch.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr double grace_seconds = 1;
constexpr double glance_seconds = 0.01;  // An exit is noticed within this time.
constexpr std::size_t longest_line = 64 << 20;
constexpr std::size_t longest_printed_line = 4096;

// Leads the group, and kills it when its input closes, which only this process holds open. Unlike
// PR_SET_PDEATHSIG, this reaches grandchildren, and doesn't depend on the thread that started it.
constexpr const char* watchman = "trap '' HUP INT TERM; read -r line; kill -s KILL 0";

// As exec takes them. They point into `words`.
std::vector<char*> arguments_of(const std::vector<std::string>& words) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (const std::string& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  return arguments;
}

// `streams` become its standard input, output and error. A `group` of 0 is a new one. Without
// any, it has this process's group and takes signals as this process does.
pid_t spawn(const std::vector<std::string>& words, const std::array<int, 3>& streams,
            std::optional<pid_t> group) {
  const std::vector<char*> arguments = arguments_of(words);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int stream = 0; stream < std::ssize(streams); ++stream) {
    posix_spawn_file_actions_adddup2(&actions, streams.at(stream), stream);
  }
  sigset_t all;
  sigset_t blocked;
  sigfillset(&all);
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGUSR1);  // A scheduler sends this request for a save to the whole job.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setpgroup(&attributes, group.value_or(0));
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);

  pid_t child = 0;
  errno = posix_spawnp(&child, arguments[0], &actions, group ? &attributes : nullptr,
                       arguments.data(), environ);
  const std::string failure = errno != 0 ? last_system_error() : "";
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (!failure.empty()) throw Error("can't run {}: {}", words[0], failure);
  return child;
}

// Appends as much as a pipe holds, without waiting. Returns false at its end.
bool read_ready(int descriptor, std::string& bytes) {
  std::array<char, 64 << 10> buffer;
  const ssize_t size = read(descriptor, buffer.data(), buffer.size());
  if (size > 0) bytes.append(buffer.data(), size);
  return size != 0;
}

std::string describe_ending(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was ended by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

}  // namespace

std::string python_program() {
  const char* chosen = std::getenv("FTUNE_PYTHON");
  return chosen != nullptr && *chosen != '\0' ? chosen : "python3";
}

std::vector<std::string> python_command(const std::string& python, std::string_view source,
                                        const std::vector<std::string>& arguments) {
  // -c puts "" on sys.path, which -P prevents only from Python 3.11 on.
  constexpr const char* starter =
      "import sys; sys.path[:] = filter(None, sys.path); "
      "exec(compile(sys.argv.pop(), '<ftune>', 'exec'))";
  std::vector<std::string> words{python, "-u", "-c", starter};
  words.insert(words.end(), arguments.begin(), arguments.end());
  words.emplace_back(source);
  return words;
}

bool run_program(const std::vector<std::string>& words, int output, int errors) {
  const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const pid_t child = spawn(words, {nothing.number(), output, errors}, std::nullopt);
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

bool run_program(const std::vector<std::string>& words, const Path& log) {
  const Descriptor file(open(log.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (file.number() < 0) throw Error("{}: can't write it: {}", log.string(), last_system_error());
  return run_program(words, file.number(), file.number());
}

ChildProcess::Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("can't make a pipe: {}", last_system_error());
  reader = Descriptor(ends[0]);
  writer = Descriptor(ends[1]);
}

ChildProcess::ChildProcess(const std::vector<std::string>& words, Listener listener)
    : listener_(std::move(listener)) {
  const int errors = errors_.writer.number();
  group_ = spawn({"/bin/sh", "-c", watchman}, {lifeline_.reader.number(), errors, errors}, 0);
  try {
    child_ = spawn(words, {input_.reader.number(), output_.writer.number(), errors}, group_);
  } catch (const Error&) {
    kill_group();
    throw;
  }
  lifeline_.reader = Descriptor();
  output_.writer = Descriptor();
  errors_.writer = Descriptor();
  for (const Descriptor* ours : {&input_.writer, &output_.reader, &errors_.reader}) {
    fcntl(ours->number(), F_SETFL, O_NONBLOCK);
  }
}

ChildProcess::~ChildProcess() {
  input_.writer = Descriptor();
  wait_for_ending();
  kill_group();
}

void ChildProcess::send(std::string_view line) { unsent_.append(line).push_back('\n'); }

std::optional<std::string> ChildProcess::receive(double seconds) {
  const Stopwatch waited;
  std::size_t end = received_.find('\n');
  while (end == std::string::npos && !ending_) {
    const std::size_t searched = received_.size();
    if (searched > longest_line)
      throw Error("it wrote a line of over {}", human_bytes(longest_line));
    exchange(std::min(seconds, glance_seconds));
    end = received_.find('\n', searched);
    if (waited.seconds() >= seconds) break;
  }
  if (end == std::string::npos) return std::nullopt;
  std::string line = received_.substr(0, end);
  received_.erase(0, end + 1);
  pass_on_printed(/*unfinished_too=*/true);
  return line;
}

void ChildProcess::terminate() {
  if (ending_) return;
  kill(child_, SIGTERM);
  wait_for_ending();
  if (ending_) return;
  kill(child_, SIGKILL);
  wait_for_ending();
}

// Moves what can be moved on all three streams, so that neither side waits for the other.
void ChildProcess::exchange(double seconds) {
  std::array<pollfd, 3> streams{{{unsent_.empty() ? -1 : input_.writer.number(), POLLOUT, 0},
                                 {output_.reader.number(), POLLIN, 0},
                                 {errors_.reader.number(), POLLIN, 0}}};
  poll(streams.data(), streams.size(), static_cast<int>(1000 * seconds));
  if (streams[0].revents != 0) {
    const ssize_t size = write(streams[0].fd, unsent_.data(), unsent_.size());
    if (size > 0) unsent_.erase(0, size);
  }
  // Before reading, so that all that it wrote has come by the time that its end is known.
  if (int status = 0; waitpid(child_, &status, WNOHANG) != 0) ending_ = describe_ending(status);
  if (!read_ready(output_.reader.number(), received_)) output_.reader = Descriptor();
  if (!read_ready(errors_.reader.number(), printed_)) errors_.reader = Descriptor();
  pass_on_printed(/*unfinished_too=*/ending_.has_value());
}

void ChildProcess::pass_on_printed(bool unfinished_too) {
  std::string_view rest = printed_;
  while (!rest.empty()) {
    const std::string_view line = rest.substr(0, std::min(rest.find('\n'), longest_printed_line));
    if (line.size() == rest.size() && !unfinished_too) break;
    listener_(line);
    rest.remove_prefix(line.size());
    if (rest.starts_with('\n')) rest.remove_prefix(1);
  }
  printed_.erase(0, printed_.size() - rest.size());
}

void ChildProcess::wait_for_ending() {
  for (const Stopwatch waited; !ending_ && waited.seconds() < grace_seconds;) {
    exchange(glance_seconds);
    received_.clear();
  }
}

void ChildProcess::kill_group() {
  kill(-group_, SIGKILL);
  waitpid(group_, nullptr, 0);
  if (child_ == 0 || ending_) return;
  kill(child_, SIGKILL);  // It may have left the group.
  waitpid(child_, nullptr, 0);
}

}  // namespace ftune
