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

struct Workload {
  std::function<MemoryUse(const Plan&)> measure;
  std::int64_t layers = 0;
  std::int64_t layer_weights = 0;  // In all layers together: a token costs two operations for each.
  bool quantized = false;
  bool on_gpu = false;

  std::int64_t longest_example = 0;
  std::int64_t most_examples = 0;  // In one micro-batch.
  std::int64_t most_tokens = 0;    // That many examples never have more.
  // How many examples share a prompt; and with rollouts, which may part them between micro-batches,
  // how many of the longest example's tokens that is.
  std::int64_t shared_tokens = 0;
  std::int64_t group = 1;
};

struct Room {
  std::vector<std::int64_t> arenas;    // For each partition.
  std::int64_t host = 0;               // For offloading.
  std::vector<std::int64_t> rollouts;  // Any that take turns in the arenas make them this large.
};

// Nothing, if no plan fits.
std::optional<Plan> fastest_plan(const Workload& workload, const Room& room);
std::optional<Plan> fastest_policy(const Workload& workload, const Room& room,
                                   const Chunking& chunking);

// The plan that takes the least of the device, given `host` bytes to offload to.
Plan leanest_plan(const Workload& workload, std::int64_t host);

}  // namespace ftune
