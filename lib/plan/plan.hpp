// How a run is executed. The recipe fixes its mathematics, and nothing here changes that.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/placement.hpp"

namespace ftune {

// How work is cut up. That changes rounding, so it follows from the recipe and the device's total
// memory alone, never from what happens to be free or from timing, and a checkpoint records it.
struct Chunking {
  std::int64_t most_tokens = 0;  // In one micro-batch.
  std::int64_t most_examples = 0;
  std::int64_t tile = 0;        // Tokens that go through an MLP at once.
  std::int64_t loss_chunk = 0;  // Targets whose logits exist at once.
  // In one micro-batch, where a shared prompt's come again for each reply. 0 if none is shared.
  std::int64_t most_keys = 0;
  std::int64_t rollout_bytes = 0;  // They decide which sequences are decoded together.

  bool operator==(const Chunking&) const = default;
};

// Activation checkpointing (selective or full) and offloading. They change no bit, so they can
// adapt to the memory at hand. Each is a count of layers, from the first. Of a split model, each
// partition takes its share of the count, rounded up.
struct ActivationPolicy {
  std::int64_t selective = 0;   // They keep only their blocks' inputs and attention's output.
  std::int64_t recomputed = 0;  // Of those, they keep only the layer's input: full checkpointing.
  std::int64_t offloaded = 0;   // Of the selective, what they keep waits in host memory.

  bool operator==(const ActivationPolicy&) const = default;
};

struct Plan {
  Chunking chunking;
  ActivationPolicy policy;
  std::vector<std::int64_t> rollout_shares;  // What each partition has of `chunking.rollout_bytes`.
  Placement placement;
};

struct MicroBatch {
  std::int64_t first = 0;
  std::int64_t count = 0;

  bool operator==(const MicroBatch&) const = default;
};

// Cuts examples of these lengths, in order, into as few micro-batches as `chunking` allows.
std::vector<MicroBatch> cut(std::span<const std::int64_t> lengths, const Chunking& chunking);

// An example whose first tokens are computed once for all its neighbours of the same group.
struct SharedLength {
  std::int64_t group = 0;
  std::int64_t shared = 0;
  std::int64_t own = 0;
};
std::vector<MicroBatch> cut_shared(std::span<const SharedLength> lengths, const Chunking& chunking);

}  // namespace ftune
