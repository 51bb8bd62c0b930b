#include "support/host.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>

#include <sys/statvfs.h>
#include <unistd.h>

namespace ftune {

std::int64_t host_memory() {
  std::ostringstream groups;
  groups << std::ifstream("/proc/self/cgroup").rdbuf();
  return host_memory(groups.str(), "/sys/fs/cgroup");
}

// A line is ID:CONTROLLERS:GROUP, with no controllers in version 2. Any group above ours can hold
// the lowest limit.
std::int64_t host_memory(std::string_view groups, const Path& mount) {
  std::int64_t lowest = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto consider = [&](const Path& file) {
    if (std::int64_t limit = 0; std::ifstream(file) >> limit) lowest = std::min(lowest, limit);
  };
  std::istringstream lines{std::string(groups)};
  for (std::string line; std::getline(lines, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    Path folder = unified ? mount : mount / "memory";
    const char* name = unified ? "memory.max" : "memory.limit_in_bytes";
    consider(folder / name);
    for (const Path& part :
         Path(line.substr(line.find(':', line.find(':') + 1) + 1)).relative_path()) {
      consider((folder /= part) / name);
    }
  }
  return lowest;
}

Path nearest_existing(const Path& path) {
  Path existing = std::filesystem::absolute(path);
  for (std::error_code ignored; !exists(existing, ignored);) existing = existing.parent_path();
  return existing;
}

std::int64_t free_disk(const Path& path) {
  constexpr std::int64_t kUnknown = std::numeric_limits<std::int64_t>::max() / 2;
  struct statvfs disk{};
  if (statvfs(nearest_existing(path).c_str(), &disk) != 0 || disk.f_blocks == 0) return kUnknown;
  const double bytes = static_cast<double>(disk.f_bavail) * static_cast<double>(disk.f_frsize);
  return bytes < 0x1p62 ? static_cast<std::int64_t>(bytes) : kUnknown;
}

}  // namespace ftune
