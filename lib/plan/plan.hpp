// How a step is cut into micro-batches. That changes rounding, so it follows from the recipe and
// the device's total memory alone: never from what happens to be free, and never from timing.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace ftune {

// What training takes, in bytes, known from shapes alone.
struct Footprint {
  std::int64_t state = 0;              // Weights, gradients and the optimizer's moments.
  std::int64_t saved_per_token = 0;    // Kept from the forward pass for the backward pass.
  std::int64_t working_per_token = 0;  // Needed for a moment on top of that.
  std::int64_t logits_per_target = 0;
};

struct PlanRequest {
  Footprint footprint;
  bool on_gpu = false;
  std::int64_t memory = 0;
  std::int64_t longest_example = 0;
  std::optional<std::int64_t> most_examples;
};

struct Plan {
  std::int64_t most_tokens = 0;  // In one micro-batch.
  std::int64_t most_examples = 0;
  std::int64_t loss_chunk = 0;  // Targets whose logits exist at once.

  bool operator==(const Plan&) const = default;
};

// Throws InputError, with the changes that would help, if the longest example can't fit.
Plan make_plan(const PlanRequest& request);

struct MicroBatch {
  std::int64_t first = 0;
  std::int64_t count = 0;

  bool operator==(const MicroBatch&) const = default;
};

// Cuts examples of these lengths, in order, into as few micro-batches as the plan allows.
std::vector<MicroBatch> cut(std::span<const std::int64_t> lengths, const Plan& plan);

}  // namespace ftune
