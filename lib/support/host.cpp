#include "support/host.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include <sys/statvfs.h>
#include <unistd.h>

namespace ftune {
namespace {

constexpr const char* kGroupsMount = "/sys/fs/cgroup";

std::string own_groups() {
  std::ostringstream groups;
  groups << std::ifstream("/proc/self/cgroup").rdbuf();
  return groups.str();
}

std::optional<std::int64_t> number_in(const Path& file) {
  std::int64_t number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

// From a file whose lines each start with a name and a number.
std::optional<std::int64_t> number_in(const Path& file, std::string_view name) {
  std::ifstream lines(file);
  std::int64_t number = 0;
  for (std::string word; lines >> word;) {
    if (word == name && lines >> number) return number;
  }
  return std::nullopt;
}

struct LimitedGroup {
  Path folder;
  bool unified = false;  // Of version 2.
  std::int64_t limit = 0;

  // Without the page cache, which gives way.
  std::int64_t used() const {
    const auto cached = [&](const std::string& name) {
      return number_in(folder / "memory.stat", unified ? name : "total_" + name).value_or(0);
    };
    const auto all = number_in(folder / (unified ? "memory.current" : "memory.usage_in_bytes"));
    return all ? *all - cached("active_file") - cached("inactive_file") : 0;
  }
};

// A line is ID:CONTROLLERS:GROUP, with no controllers in version 2. Any group above ours can hold
// the lowest limit.
std::vector<LimitedGroup> limited_groups(std::string_view groups, const Path& mount) {
  std::vector<LimitedGroup> found;
  std::istringstream lines{std::string(groups)};
  for (std::string line; std::getline(lines, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const auto consider = [&](const Path& group) {
      if (const auto limit = number_in(group / (unified ? "memory.max" : "memory.limit_in_bytes")))
        found.push_back({group, unified, *limit});
    };
    Path folder = unified ? mount : mount / "memory";
    consider(folder);
    for (const Path& part :
         Path(line.substr(line.find(':', line.find(':') + 1) + 1)).relative_path()) {
      consider(folder /= part);
    }
  }
  return found;
}

}  // namespace

std::int64_t host_memory() { return host_memory(own_groups(), kGroupsMount); }

std::int64_t host_memory(std::string_view groups, const Path& mount) {
  std::int64_t lowest = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const LimitedGroup& group : limited_groups(groups, mount))
    lowest = std::min(lowest, group.limit);
  return lowest;
}

std::int64_t free_host_memory() { return free_host_memory(own_groups(), kGroupsMount); }

std::int64_t free_host_memory(std::string_view groups, const Path& mount) {
  const auto kibibytes = number_in("/proc/meminfo", "MemAvailable:");
  std::int64_t lowest = kibibytes ? *kibibytes * 1024 : host_memory(groups, mount);
  for (const LimitedGroup& group : limited_groups(groups, mount)) {
    const std::int64_t used = std::clamp<std::int64_t>(group.used(), 0, group.limit);
    lowest = std::min(lowest, group.limit - used);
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
