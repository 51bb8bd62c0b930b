// Where each temporary tensor of a pass lies, in one block of memory for each site: a site is one
// of the devices that a model's layers are split over, and most runs have only site 0.
#pragma once

#include <cstdint>
#include <vector>

namespace ftune {

// Time is counted in allocations: tensor i is made at time i, and is gone by time `end`.
struct Lifetime {
  std::int64_t bytes = 0;
  std::int64_t end = 0;
  std::int64_t site = 0;
};

// The most bytes that are alive at once. No layout is smaller.
std::int64_t most_alive(const std::vector<Lifetime>& lifetimes, std::int64_t site = 0);

struct Layout {
  std::vector<Lifetime> lifetimes;
  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> sizes;  // For each site, up to the last that has a tensor.

  std::int64_t size(std::int64_t site) const { return site < std::ssize(sizes) ? sizes[site] : 0; }
};

// Tensors that are alive at the same time don't overlap.
Layout lay_out(std::vector<Lifetime> lifetimes);

}  // namespace ftune
