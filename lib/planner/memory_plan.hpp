// Everything that a run takes of its devices, of the host and of the disk, worked out beforehand.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.hpp"
#include "setup/setup.hpp"

namespace ftune {

// A device to plan for. It need not be at hand.
struct Target {
  at::Device device = at::kCPU;
  std::int64_t memory = 0;  // For one rank or partition, of the device
  std::int64_t host = 0;    // and of its host.

  bool gpu() const { return device.is_cuda(); }
};
// For the device that was opened, and then for any others that may take layers. Each is the least
// that any rank of the world has, so that all make the same plan.
std::vector<Target> targets_of(const at::TensorOptions& opened, const Recipe& recipe,
                               const World& world);

// In bytes, on one partition.
struct PartitionPlan {
  Target target;
  std::int64_t layers = 0;
  std::int64_t teacher_layers = 0;
  std::int64_t budget = 0;

  std::int64_t runtime = 0;  // The CUDA context, libraries, and small temporaries.
  std::int64_t weights = 0;
  std::int64_t teacher = 0;
  std::int64_t training_state = 0;  // Masters, gradients, moments and any reference policy.
  std::int64_t exchange = 0;        // All-gather, gradient and dispatch buffers.
  std::int64_t staging = 0;         // While loading, before there is an arena.
  std::int64_t references = 0;      // On a GPU, the temporaries of ops that have no kernel.
  std::int64_t arena = 0;
  std::int64_t peak_live_bytes = 0;   // In the arena, while training,
  std::int64_t while_validating = 0;  // while validating,
  std::int64_t rollouts = 0;          // and for rollouts.

  std::int64_t resident() const { return runtime + weights + teacher + training_state + exchange; }
  std::int64_t peak() const { return resident() + std::max(arena + references, staging); }
  std::int64_t spare() const { return budget - peak(); }
};

// In bytes, for the rank that has the most.
struct MemoryPlan {
  Plan plan;
  bool sharded = false;
  std::int64_t expert_ranks = 1;
  std::vector<PartitionPlan> partitions;
  Traffic traffic;
  std::int64_t tower = 0;  // Among the first partition's weights.

  // On the host. On the CPU the partitions have all but the first of these already.
  std::int64_t offloaded = 0;
  std::int64_t save_buffer = 0;
  std::int64_t decoded_pictures = 0;
  std::int64_t kept_tokens = 0;  // Of pictures, so that they go through the tower once.
  std::int64_t host_runtime = 0;
  std::int64_t host_weights = 0;
  std::int64_t host_state = 0;    // The optimizer's, and gradients.
  std::int64_t host_staging = 0;  // Pages of a file, while loading.

  // Over the bus, in either direction, for the largest micro-batch; and besides, for the update.
  std::int64_t moved_each_micro_batch = 0;
  std::int64_t moved_each_step = 0;
  // How much longer a step is expected to take than with no limit on memory: 0.25 is a quarter.
  double extra_time = 0;
  double tower_share = 0;  // Of the work of a step whose pictures are new.

  std::int64_t checkpoint = 0;  // On disk: one of them,
  std::int64_t disk = 0;        // and the most that the run holds at once.

  std::int64_t for_pictures() const { return decoded_pictures + kept_tokens; }
  bool is_split() const { return partitions.size() > 1; }
  Parallelism parallelism(const World& world) const;
  // A teacher is sharded or split whenever the model is.
  Parallelism teacher_parallelism(const World& world) const;
  const PartitionPlan& largest() const {
    return *std::ranges::max_element(partitions, {}, &PartitionPlan::peak);
  }
  std::int64_t peak() const { return largest().peak(); }
  std::int64_t budget() const { return largest().budget; }
  std::int64_t host_peak() const;
};

// The fastest plan within the budget, with `chunking` if they are given and fit. Unless the recipe
// has a strategy, it shards or splits only what doesn't fit whole, and prefers that to placing
// anything on the host. If nothing fits, it throws InputError with the need, the budget, and the
// changes that would fit.
MemoryPlan plan_memory(const Setup& setup, const std::vector<Target>& targets,
                       const std::optional<Chunking>& chunking = {});

// The same for devices at hand, on which the budget becomes a hard cap. If other processes hold
// some of one, only the activation policy and the placement change, which changes no result; if
// that isn't enough, it throws Error. All ranks must call it.
MemoryPlan settle_memory(const Setup& setup, const at::TensorOptions& opened, const World& world,
                         const std::optional<Chunking>& chunking = {});

// "shard over 4 ranks", "split_layers, 15 on cuda:0 and 17 on cuda:1", or for one device "none".
std::string describe_strategy(const Setup& setup, const MemoryPlan& memory);

// "micro-batches of up to 8,192 tokens; 12 of 32 layers recompute"
std::string describe(const Plan& plan, std::int64_t layers);

}  // namespace ftune
