// The one layout of tokens: a flat run cut into segments, with no padding and no masks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/example.hpp"
#include "support/random.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// Segment i is rows starts[i] to starts[i + 1].
struct Segments {
  Segments(std::vector<std::int32_t> boundaries, at::Device device);

  std::vector<std::int32_t> starts;
  Tensor device_starts;
  std::int64_t longest = 0;
};

struct Batch {
  Tensor ids;        // [tokens]
  Tensor positions;  // [tokens]: they restart in each segment.
  // [tokens]: a random key for each, which follows its example and position rather than its row,
  // so that dropout doesn't depend on how a step is cut into batches.
  Tensor row_keys;
  Segments rows;
  Segments keys;       // What each segment attends to: itself, after any tokens that are cached.
  Tensor target_rows;  // [targets]: the rows that predict a target,
  Tensor target_ids;   // [targets]: and what each should predict.

  std::int64_t tokens() const { return ids.size(0); }
};

// One segment for each example. Example i is number `first_number + i` under `key`.
Batch pack(std::span<const Example> examples, at::Device device, RandomKey key = RandomKey(),
           std::int64_t first_number = 0);

// One segment that follows `cached` earlier tokens, and has no targets.
Batch continuation(std::span<const std::int32_t> ids, std::int64_t cached, at::Device device);

}  // namespace ftune
