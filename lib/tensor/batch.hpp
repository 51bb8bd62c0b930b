// The one layout of tokens: a flat run cut into segments, with no padding and no masks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "support/example.hpp"
#include "support/random.hpp"
#include "tensor/batch_pictures.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// Segment i is rows starts[i] to starts[i + 1].
struct Segments {
  Segments(std::vector<std::int32_t> boundaries, at::Device device);

  std::vector<std::int32_t> starts;
  Tensor device_starts;
  // For keys, when segments continue a parent: the batch's row that each key comes from, int64
  // [starts.back()]. A parent's rows are listed again for each child. Else undefined.
  Tensor sources;
};

// A GPU's batches of up to this many tokens may be replayed from a graph; see engine/replay.hpp.
// Beyond it, the host keeps ahead of an H100 on all but the very smallest models.
inline constexpr std::int64_t kLongestReplayed = 2048;

struct Batch {
  Tensor ids;        // [tokens]
  Tensor positions;  // [tokens]: they restart in each segment.
  // [tokens]: a random key for each, which follows its example and position rather than its row,
  // so that dropout doesn't depend on how a step is cut into batches.
  Tensor row_keys;
  Segments rows;
  Segments keys;           // What each segment attends to: itself, after its parent or a cache.
  Tensor target_rows;      // [targets]: the rows that predict a target,
  Tensor target_ids;       // [targets]: and what each should predict.
  double temperature = 1;  // The targets' log-probabilities are those of logits / temperature.
  Tensor noise_bounds;     // For NEFTune, fp32 [tokens]: how far each embedding may stray.
  BatchPictures pictures;
  // While decoding after pictures, [tokens]: the positions for M-RoPE, on all its axes.
  Tensor lagging_positions;
  RandomKey key{0};  // What `row_keys` follow from.
  // For `Model::ends_on_targets`: `target_rows`, then others as filler, and the keys of all those.
  // There is at least one, and a batch that may be replayed lists every row.
  Tensor last_rows;
  Tensor last_row_keys;

  std::int64_t tokens() const { return ids.size(0); }
  // A copy for blocks on `device`. Its targets stay where they are, with the loss.
  Batch to(at::Device device) const;
};

// One segment for each example. Under `key`, example i has `numbers[i]`, or without those i.
Batch pack(std::span<const Example> examples, at::Device device, RandomKey key = RandomKey(),
           std::span<const std::int64_t> numbers = {});

// Neither part is empty.
struct Branch {
  std::span<const std::int32_t> prompt;
  std::span<const std::int32_t> targets;
  // For both parts together, if other tokens than `targets` are to be predicted. The parent's rows
  // follow the first of its branches.
  std::span<const std::uint8_t> is_target;
  std::span<const Picture> pictures;  // Of both parts. None lies across the parent's end.
};

// One segment for each branch, with a row for each target. Neighbours whose prompt is the same span
// continue one parent segment, which holds all of it but the last token. There are no row keys.
Batch pack_shared(std::span<const Branch> branches, at::Device device);

}  // namespace ftune
