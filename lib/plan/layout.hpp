// Where each temporary tensor of a pass lies, in one block of memory for each partition. A
// partition is one of the devices that the layers are split over; most runs have only partition 0.
#pragma once

#include <cstdint>
#include <vector>

namespace ftune {

// Time is counted in allocations: tensor i is made at time i, and is gone by time `end`.
struct Lifetime {
  std::int64_t bytes = 0;
  std::int64_t end = 0;
  std::int64_t partition = 0;
};

// The most bytes that are alive at once. No layout is smaller.
std::int64_t peak_live_bytes(const std::vector<Lifetime>& lifetimes, std::int64_t partition = 0);

struct Layout {
  std::vector<Lifetime> lifetimes;
  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> sizes;  // For each partition, up to the last that has a tensor.

  std::int64_t size(std::int64_t partition) const {
    return partition < std::ssize(sizes) ? sizes[partition] : 0;
  }
};

// Tensors that are alive at the same time don't overlap.
Layout lay_out(std::vector<Lifetime> lifetimes);

}  // namespace ftune
