// What a run's pictures take of the host. On a device they take only the passes' scratch memory.
#pragma once

#include <cstdint>

#include "setup/setup.hpp"

namespace ftune {

// For the results of a frozen vision tower, pinned: room for those of a small data set, if it is
// seen more than once, or else for a step's, if the objective makes several passes. Otherwise 0.
std::int64_t kept_token_bytes(const Setup& setup);

// Those, and the pictures that are decoded ahead of their use.
std::int64_t picture_host_bytes(const Setup& setup);

}  // namespace ftune
