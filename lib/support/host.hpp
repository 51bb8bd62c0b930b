#pragma once

#include <cstdint>

#include "support/files.hpp"

namespace ftune {

// The host's memory, or the limit of this process's control group if that is lower.
std::int64_t host_memory();
// The same, given the text of /proc/self/cgroup and the folder where control groups are mounted.
std::int64_t host_memory(std::string_view groups, const Path& mount);

// What can still be taken of that, now. The page cache counts as free.
std::int64_t free_host_memory();
std::int64_t free_host_memory(std::string_view groups, const Path& mount);

// The nearest folder at or above `path` that exists.
Path nearest_existing(const Path& path);

// What can still be written where `path` is, or would be. Some network and FUSE file systems
// report no size; they count as having room for anything, and the result can still be added to.
std::int64_t free_disk(const Path& path);

}  // namespace ftune
