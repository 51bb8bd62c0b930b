// Everything that a run takes of its device, of the host and of the disk, worked out beforehand.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "plan/plan.hpp"
#include "stages/setup.hpp"

namespace ftune {

// A device to plan for. It need not be at hand.
struct Target {
  bool gpu = false;
  std::int64_t memory = 0;  // For one rank, of the device
  std::int64_t host = 0;    // and of its host.
};
// The least that any rank of the team has, so that all make the same plan.
Target target_of(at::Device device, const Recipe& recipe, const Team& team);

// In bytes, for the rank that has the most.
struct MemoryPlan {
  Plan plan;
  bool sharded = false;
  Target target;
  std::int64_t budget = 0;

  std::int64_t runtime = 0;  // The CUDA context, libraries, and small temporaries.
  std::int64_t weights = 0;
  std::int64_t training_state = 0;  // Masters, gradients, moments and any reference policy.
  Overhead exchange;
  std::int64_t staging = 0;  // While loading, before there is an arena.
  std::int64_t arena = 0;
  std::int64_t most_alive = 0;        // In the arena, while training,
  std::int64_t while_validating = 0;  // and while validating.

  std::int64_t offloaded = 0;  // On the host.
  std::int64_t save_buffer = 0;
  std::int64_t checkpoint = 0;  // On disk: one of them,
  std::int64_t disk = 0;        // and the most that the run holds at once.

  std::int64_t resident() const { return runtime + weights + training_state + exchange.buffers; }
  std::int64_t peak() const { return resident() + std::max(arena, staging); }
};

// The fastest plan within the budget, with `cuts` if they are given and fit. Unless the recipe has
// a strategy, it shards only what doesn't fit whole. If nothing fits, it throws InputError with the
// need, the budget, and the changes that would fit.
MemoryPlan plan_memory(const Setup& setup, Target target, const std::optional<Cuts>& cuts = {});

// The same for a device at hand, on which the budget becomes a hard cap. If other processes hold
// some of it, only the placement changes, which changes no result; if that isn't enough, it throws
// Error. All ranks must call it.
MemoryPlan settle_memory(const Setup& setup, at::Device device, const Team& team,
                         const std::optional<Cuts>& cuts = {});

// "shard over 4 ranks", or for one rank "none".
std::string describe_strategy(const Setup& setup, const MemoryPlan& memory);

// "micro-batches of up to 8,192 tokens; 12 of 32 layers recompute"
std::string describe(const Plan& plan, std::int64_t layers);

}  // namespace ftune
