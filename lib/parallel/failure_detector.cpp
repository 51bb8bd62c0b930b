#include "parallel/failure_detector.hpp"

#include <csignal>
#include <cstring>
#include <utility>

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "parallel/failure.hpp"
#include "parallel/socket.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

constexpr std::string_view kGoodbye = "goodbye";

int reap(FailureDetector::Line& line) {
  int status = 0;
  if (line.child > 0) TEMP_FAILURE_RETRY(waitpid(std::exchange(line.child, 0), &status, 0));
  return status;
}

Error death_of(FailureDetector::Line& line) {
  if (line.child == 0) return Error("{} is gone: it was killed, or its host is cut off", line.name);
  const int status = reap(line);
  if (!WIFSIGNALED(status))
    return Error("{} exited with status {}", line.name, WEXITSTATUS(status));
  return Error("{} was killed by SIG{}{}", line.name, sigabbrev_np(WTERMSIG(status)),
               WTERMSIG(status) == SIGKILL ? ", as happens when the host runs out of memory" : "");
}

}  // namespace

FailureDetector::FailureDetector(bool leads, std::vector<Line> lines)
    : leads_(leads), lines_(std::move(lines)), watcher_([this] { watch(); }) {}

void FailureDetector::watch() {
  std::vector<pollfd> polled;
  polled.reserve(lines_.size());
  for (const Line& line : lines_) polled.push_back({line.socket.number(), POLLIN});
  for (std::size_t open = lines_.size(); open > 0;) {
    if (poll(polled.data(), polled.size(), -1) <= 0) continue;
    for (std::size_t i = 0; i < lines_.size(); ++i) {
      if (polled[i].revents == 0) continue;
      polled[i].fd = -1;
      --open;
      std::string word = socket::receive(lines_[i].socket);
      if (word == kGoodbye) continue;
      if (failed_.exchange(true)) return;
      if (word.empty()) word = pack_failure(death_of(lines_[i]), "");
      if (leads_) end_others(word);
      throw_packed(word);
    }
  }
}

// Children share this process's log, so they need not say it again.
void FailureDetector::end_others(const std::string& packed) {
  for (const Line& line : lines_) {
    if (line.child > 0) {
      kill(line.child, SIGKILL);
    } else {
      socket::send(line.socket, packed);
    }
    shutdown(line.socket.number(), SHUT_RD);  // Wakes the watcher.
  }
  for (Line& line : lines_) reap(line);
}

void FailureDetector::part() {
  if (leads_) watcher_.join();
  for (const Line& line : lines_) socket::send(line.socket, kGoodbye);
  if (!leads_) watcher_.join();
  for (Line& line : lines_) reap(line);
}

void FailureDetector::fail(const std::string& packed) {
  if (!leads_) {
    socket::send(lines_.front().socket, packed);
  } else if (!failed_.exchange(true)) {
    end_others(packed);
  }
  watcher_.join();
}

}  // namespace ftune
