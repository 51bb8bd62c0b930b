#pragma once

#include <cstdint>
#include <vector>

namespace ftune {

// What NumPy's `default_rng(seed).permutation(count)` gives, and so the order of the rows after
// `shuffle(seed)` in the `datasets` library. `count` is below 2³².
std::vector<std::uint32_t> numpy_permutation(std::uint64_t seed, std::size_t count);

}  // namespace ftune
