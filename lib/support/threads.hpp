#pragma once

#include <cstddef>
#include <functional>

namespace ftune {

// Calls `work` with each index below `count`, on every core that the process may use.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& work);

}  // namespace ftune
