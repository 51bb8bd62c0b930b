#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "rewards/command.hpp"
#include "support/child.hpp"

namespace ftune::rewards {

// One process of a reward or a tool. What it prints goes to the log, without its secrets.
class Process {
 public:
  // `command` must outlive it. Throws Error if it can't be started.
  Process(std::string name, const ProgramRecipe& program, const Command& command);

  // Starts the count of printed lines afresh.
  void send(std::string_view line);
  // Its next line, if one comes within `seconds`. Throws Error once it has ended.
  std::optional<std::string> receive(double seconds);

  // Ends it, and throws the Error that says where it was.
  [[noreturn]] void time_out(double seconds);
  // Ends it, and logs no more.
  void dismiss();

 private:
  void note_printed(std::string_view bytes);
  std::string last_words() const;

  const Command* command_;
  std::string name_;
  std::int64_t lines_printed_ = 0;
  std::deque<std::string> last_lines_;
  std::optional<ChildProcess> child_;  // Last, since it still prints while it ends.
};

}  // namespace ftune::rewards
