// Other programs: one that is waited for, and one that runs beside this one and trades lines.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <sys/types.h>

#include "support/descriptor.hpp"
#include "support/files.hpp"

namespace ftune {

// FTUNE_PYTHON, or else python3.
std::string python_program();

// The words that have `python` run the script `source`, unbuffered. No file is written, and no
// module is imported from the working directory.
std::vector<std::string> python_command(const std::string& python, std::string_view source,
                                        const std::vector<std::string>& arguments = {});

// Runs a program from the PATH, with no shell, and waits. It prints to the two descriptors. Returns
// whether it succeeded; throws Error if it can't be started.
bool run_program(const std::vector<std::string>& words, int output, int errors);
// The same, with all that it prints going to `log`.
bool run_program(const std::vector<std::string>& words, const Path& log);

// It has its own process group, so the terminal's Ctrl-C doesn't reach it, and default signal
// handling but for SIGUSR1, which is blocked. The group ends with this object, or with this
// process, however that ends.
class ChildProcess {
 public:
  using Listener = std::function<void(std::string_view line)>;

  // Runs a program from the PATH, with no shell. `listener` gets what it writes to standard error,
  // from within the calls below. Throws Error if it can't be started.
  ChildProcess(const std::vector<std::string>& words, Listener listener);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  // Closes its input, and gives it a moment to leave by itself.
  ~ChildProcess();

  // Never blocks: the line goes to its standard input during `receive`.
  void send(std::string_view line);

  // The next line of its standard output, if one comes within `seconds`. Throws Error for a line
  // that seems to have no end.
  std::optional<std::string> receive(double seconds);

  // Once it has ended, how: "exited with status 3". Its last lines can still be received.
  const std::optional<std::string>& ending() const { return ending_; }

  // Sends SIGTERM, and listens for a moment.
  void terminate();

 private:
  struct Pipe {
    Pipe();
    Descriptor reader;
    Descriptor writer;
  };

  void exchange(double seconds);
  void pass_on_printed(bool unfinished_too);
  void wait_for_ending();
  void kill_group();

  Listener listener_;
  Pipe lifeline_;
  Pipe input_;  // Its reader stays open here, so that writing never raises SIGPIPE.
  Pipe output_;
  Pipe errors_;
  pid_t group_ = 0;
  pid_t child_ = 0;
  std::string unsent_;
  std::string received_;
  std::string printed_;
  std::optional<std::string> ending_;
};

}  // namespace ftune
