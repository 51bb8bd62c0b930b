// Finding the fastest plan that fits.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "plan/layout.hpp"
#include "plan/plan.hpp"

namespace ftune {

// What the largest micro-batch takes under a plan.
struct MemoryUse {
  std::vector<Lifetime> scratch;
  std::int64_t host_bytes = 0;       // Offloaded.
  std::int64_t reference_bytes = 0;  // Beside each arena, for ops that have no kernel.
};

// What a placement does for the first partition, and what it costs. In bytes.
struct Relief {
  Placement placement;
  std::int64_t freed = 0;  // It may be negative, as streaming takes buffers.
  std::int64_t host = 0;
  std::int64_t staging = 0;  // That loading takes besides.

  // What crosses the bus behind the computation: in each direction of a pass, and for a teacher.
  std::int64_t streamed = 0;
  std::int64_t teacher_streamed = 0;
  // What the computation waits for.
  std::int64_t each_step = 0;
  std::int64_t each_micro_batch = 0;
  std::int64_t each_tile = 0;
  std::int64_t each_loss_chunk = 0;
};

struct Workload {
  std::function<MemoryUse(const Plan&)> measure;
  std::int64_t layers = 0;
  // That a token uses, in all layers together: it costs two operations for each.
  std::int64_t layer_weights = 0;
  std::int64_t teacher_weights = 0;
  // As many weights as would cost a token what attention does, in an example of the mean length.
  std::int64_t attention_weights = 0;
  // Likewise for a token's share of its example's pictures, in a whole step.
  std::int64_t tower_weights = 0;
  bool quantized = false;
  bool on_gpu = false;

  std::int64_t longest_example = 0;
  std::int64_t most_examples = 0;  // In one micro-batch.
  std::int64_t most_tokens = 0;    // That many examples never have more.
  // How many examples share a prompt; and with rollouts, which may part them between micro-batches,
  // how many of the longest example's tokens that is.
  std::int64_t shared_tokens = 0;
  std::int64_t group = 1;
  // With examples of the mean length: in `most_examples`, and in a rank's step. 0 if not known.
  std::int64_t usual_tokens = 0;
  std::int64_t step_tokens = 0;

  Relief least;  // Mostly none.
  // Any further ones, each of which moves more than the last. Listing them takes time.
  std::function<std::vector<Relief>()> ladder;
};

struct Room {
  std::vector<std::int64_t> arenas;    // For each partition.
  std::int64_t host = 0;               // For offloading and for reliefs.
  std::vector<std::int64_t> rollouts;  // Any that take turns in the arenas make them this large.
  std::int64_t staging = 0;            // While loading, in place of the first arena.
};

// Nothing, if no plan fits.
std::optional<Plan> fastest_plan(const Workload& workload, const Room& room);
std::optional<Plan> fastest_policy(const Workload& workload, const Room& room,
                                   const Chunking& chunking);

// The plan that takes the least of the device, given `host` bytes of the host.
Plan leanest_plan(const Workload& workload, std::int64_t host);

// How much longer than with no limit on memory a step is expected to take: 0.25 is a quarter.
double extra_time(const Workload& workload, const Plan& plan, const Relief& relief,
                  std::int64_t offloaded);

}  // namespace ftune
