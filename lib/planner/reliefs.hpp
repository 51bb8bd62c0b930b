#pragma once

#include <cstdint>
#include <future>
#include <vector>

#include "model/frozen_weights.hpp"
#include "plan/search.hpp"
#include "planner/memory_plan.hpp"

namespace ftune {

// A GPU keeps 8 bytes of its own for each 4 KiB of pinned host memory.
inline constexpr std::int64_t kPinnedPerPageTableByte = 512;

// By unit, whether it is among those that a placement means by `count`.
std::vector<bool> first_units(std::int64_t count, std::int64_t layers);

// What each placement on the host would do for a run on one device.
struct Reliefs {
  // Of a unit's optimizer state, or of its gradients.
  struct State {
    std::int64_t freed = 0;
    std::int64_t on_host = 0;
  };

  Relief of(const Placement& placement) const;
  // In the order of what a freed byte costs: the embedding, streamed layers, the optimizer's state,
  // the head, and gradients.
  std::vector<Relief> ladder() const;
  // Moves the bytes of the plan's placement from its first partition to its host.
  void apply(MemoryPlan& memory) const;

  Units units;
  Placement movable;
  bool on_gpu = false;
  // Each takes another meta model, so they are made only if they are asked for.
  std::shared_future<FrozenWeights> model;
  std::shared_future<FrozenWeights> teacher;  // If there is one.
  std::vector<State> optimizer;               // By unit, as is the next.
  std::vector<State> gradients;
  std::int64_t decoding_steps = 0;  // In a training step. Each fetches all that is streamed.
};

}  // namespace ftune
