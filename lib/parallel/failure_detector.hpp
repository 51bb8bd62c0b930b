// How ranks learn that one of them has ended. Rank 0 holds a socket to each of the others, on which
// nothing is said until the end. The kernel closes it for a process that dies, so a death is known
// at once and by name, while a rank that is merely slow can take as long as it needs.
#pragma once

#include <atomic>
#include <string>
#include <thread>
#include <vector>

#include <sys/types.h>

#include "support/descriptor.hpp"

namespace ftune {

// A thread watches the lines. When another rank fails or dies it throws that, uncaught, as the main
// thread may be deep in a collective: the program's terminate handler is to show it and exit.
class FailureDetector {
 public:
  struct Line {
    Descriptor socket;
    std::string name;  // Of the other end: "rank 3 on node7".
    pid_t child = 0;   // If this process started it.
  };

  FailureDetector(bool leads, std::vector<Line> lines);
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;

  // One of these two must be called. This returns when every rank has called it.
  void part();
  // Ends the other ranks with a `pack_failure`. It returns only on rank 0.
  void fail(const std::string& packed);

 private:
  void watch();
  void end_others(const std::string& packed);

  bool leads_;
  std::vector<Line> lines_;
  std::atomic<bool> failed_ = false;
  std::thread watcher_;
};

}  // namespace ftune
