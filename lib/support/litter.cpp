#include "support/litter.hpp"

#include <string>

#include "support/log.hpp"

namespace ftune {

namespace fs = std::filesystem;

void remove_drafts(const Path& path) {
  const std::string start = fmt::format(".{}.", path.filename().string());
  std::error_code ignored;
  for (const Path& entry : fs::directory_iterator(absolute(path).parent_path(), ignored)) {
    const std::string name = entry.filename();
    if (!name.starts_with(start) || entry.extension() != ".partial") continue;
    // A file's draft has a process's id before the ending.
    if (name.find_first_not_of("0123456789.", start.size()) == name.rfind('.') + 1)
      fs::remove_all(entry, ignored);
  }
}

Path unused_name(const Path& path, std::string_view suffix) {
  Path name = Path(path) += suffix;
  for (int number = 2; exists(fs::symlink_status(name)); ++number)
    name = fmt::format("{}{}-{}", path.string(), suffix, number);
  return name;
}

void set_aside(const Path& path, const Path& now) {
  const Path aside = unused_name(path, ".kept");
  fs::rename(now.empty() ? path : now, aside);
  log::warn("{} is not as ftune wrote it, so it is kept as {}", path.string(),
            aside.filename().string());
}

}  // namespace ftune
