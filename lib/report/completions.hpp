#pragma once

#include <cstdint>
#include <fstream>
#include <optional>
#include <string_view>

#include "support/files.hpp"

namespace ftune {

// The N of a line that begins {"step":N.
std::optional<std::int64_t> step_of_line(std::string_view line);

// Lines of JSON that each begin {"step":N. There are too many to copy into each checkpoint, as the
// metrics are, so a resume takes them from the run's own file.
class CompletionsFile {
 public:
  // Replaces the file with the lines of `earlier` up to `step`. Without any, there is no file yet.
  CompletionsFile(Path path, const Path& earlier, std::int64_t step);

  void add(std::string_view lines);

 private:
  Path path_;
  std::ofstream file_;
};

}  // namespace ftune
