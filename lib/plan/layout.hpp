// Where in one block of memory each temporary tensor of a pass lies.
#pragma once

#include <cstdint>
#include <vector>

namespace ftune {

// Time is counted in allocations: tensor i is made at time i, and is gone by time `end`.
struct Lifetime {
  std::int64_t bytes = 0;
  std::int64_t end = 0;
};

// The most bytes that are alive at once. No layout is smaller.
std::int64_t most_alive(const std::vector<Lifetime>& lifetimes);

struct Layout {
  std::vector<Lifetime> lifetimes;
  std::vector<std::int64_t> offsets;
  std::int64_t size = 0;
};

// Tensors that are alive at the same time don't overlap.
Layout lay_out(std::vector<Lifetime> lifetimes);

}  // namespace ftune
