#include "report/completions.hpp"

#include <charconv>
#include <string>
#include <utility>

#include "support/error.hpp"

namespace ftune {

std::optional<std::int64_t> step_of_line(std::string_view line) {
  constexpr std::string_view kStart = R"({"step":)";
  std::int64_t step = 0;
  if (!line.starts_with(kStart) ||
      std::from_chars(line.data() + kStart.size(), line.data() + line.size(), step).ec !=
          std::errc())
    return std::nullopt;
  return step;
}

CompletionsFile::CompletionsFile(Path path, const Path& earlier, std::int64_t step)
    : path_(std::move(path)) {
  std::ifstream lines(earlier);
  if (!lines || step == 0) {
    std::filesystem::remove(path_);
    return;
  }
  AtomicFile kept(path_);
  // A line that a kill cut short has no newline.
  for (std::string line;
       std::getline(lines, line).good() && step_of_line(line).value_or(step + 1) <= step;)
    kept.write(line + '\n');
  kept.commit();
}

void CompletionsFile::add(std::string_view lines) {
  if (lines.empty()) return;
  if (!file_.is_open()) file_.open(path_, std::ios::app);
  if (!(file_ << lines << std::flush)) {
    throw Error("{}: can't write it: {}", path_.string(), last_system_error());
  }
}

}  // namespace ftune
