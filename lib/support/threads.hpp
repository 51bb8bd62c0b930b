#pragma once

#include <cstddef>
#include <functional>

namespace ftune {

// How many cores the process may use.
std::size_t usable_cores();

// Calls `work` with each index below `count`, on every core that the process may use.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& work);

}  // namespace ftune
