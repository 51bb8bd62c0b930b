#include "plan/cost.hpp"

#include <algorithm>

namespace ftune {
namespace {

// Times in this file are in steps of a model with no attention.
constexpr double kForward = 1.0 / 3;
constexpr double kAttentionBackward = 2.5;  // Times its forward pass.

double ratio(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

double attention_forward(const Workload& workload) {
  return kForward * ratio(workload.attention_weights, workload.layer_weights);
}

double time_in_layers(const Workload& workload) {
  return 1 + (1 + kAttentionBackward) * attention_forward(workload);
}

double time_in_tower(const Workload& workload) {
  return kForward * ratio(workload.tower_weights, workload.layer_weights);
}

// A shared prompt is computed again in each micro-batch that its group reaches into.
double cost_of_repeats(const Workload& workload, const Chunking& chunking) {
  const std::int64_t own = workload.longest_example - workload.shared_tokens;
  const std::int64_t together = std::min({(chunking.most_tokens - workload.shared_tokens) / own,
                                          chunking.most_examples, workload.group});
  const std::int64_t repeats = (workload.group - 1) / together;
  return ratio(repeats * workload.shared_tokens, workload.shared_tokens + workload.group * own);
}

double cost_of_chunking(const Workload& workload, const Chunking& chunking) {
  // Each piece costs as much as this many more tokens in it would.
  const std::int64_t each_batch = workload.quantized ? 350 : 100;
  constexpr std::int64_t kEachTile = 100;
  constexpr std::int64_t kEachChunk = 12;
  return ratio(each_batch, chunking.most_tokens) + ratio(kEachTile, chunking.tile) +
         ratio(kEachChunk, chunking.loss_chunk) + cost_of_repeats(workload, chunking);
}

double cost_of_policy(const Workload& workload, const ActivationPolicy& policy) {
  constexpr double kSelective = 0.24;
  constexpr double kRecomputing = 0.07;
  constexpr double kOffloading = 0.02;
  return kSelective * ratio(policy.selective, workload.layers) +
         (kRecomputing + attention_forward(workload)) * ratio(policy.recomputed, workload.layers) +
         kOffloading * ratio(policy.offloaded, workload.layers);
}

// Each pass waits for what can't move in its time. Activations and weights share the bus: in the
// forward pass they go opposite ways, and in the backward pass they take turns.
double cost_of_bus(const Workload& workload, const Plan& plan, const Relief& relief,
                   std::int64_t offloaded) {
  constexpr double kOperationsWhileAByteMoves = 20'000;  // At 30 GB/s.
  constexpr double kNeverHidden = 0.05;  // Of streaming, which takes a little from the kernels.
  const Chunking& chunking = plan.chunking;
  const auto time = [&](std::int64_t bytes, std::int64_t tokens) {
    return kForward * kOperationsWhileAByteMoves *
           ratio(bytes, 2 * workload.layer_weights * tokens);
  };
  // Weights take as long to move for a micro-batch that isn't full.
  const std::int64_t tokens = workload.usual_tokens > 0
                                  ? std::min(chunking.most_tokens, workload.usual_tokens)
                                  : chunking.most_tokens;
  const double activations = time(offloaded, chunking.most_tokens);
  const double weights = time(relief.streamed, tokens);
  const double teacher = time(relief.teacher_streamed, tokens);

  const double forward = kForward + attention_forward(workload);
  const double backward = 1 - kForward + kAttentionBackward * attention_forward(workload);
  // The last layer offloads nothing.
  const double while_offloading =
      forward * ratio(std::min(plan.policy.offloaded, workload.layers - 1), workload.layers);
  const double in_teacher = kForward * ratio(workload.teacher_weights, workload.layer_weights);
  const double both_ways = std::max(activations, weights) + std::min(activations, weights) / 4;
  const double behind = std::max({0.0, activations - while_offloading, both_ways - forward}) +
                        std::max(0.0, activations + weights - backward) +
                        std::max(0.0, teacher - in_teacher) +
                        kNeverHidden * (2 * weights + teacher);
  return behind + time(relief.each_step, std::max(workload.step_tokens, tokens)) +
         time(relief.each_micro_batch, tokens) +
         time(relief.each_tile, std::min(chunking.tile, tokens)) +
         time(relief.each_loss_chunk, std::min(chunking.loss_chunk, tokens));
}

}  // namespace

double cost(const Workload& workload, const Plan& plan, const Relief& relief,
            std::int64_t offloaded) {
  const double added = cost_of_chunking(workload, plan.chunking) +
                       cost_of_policy(workload, plan.policy) +
                       cost_of_bus(workload, plan, relief, offloaded);
  return added / (time_in_layers(workload) + time_in_tower(workload));
}

double share_of_tower(const Workload& workload) {
  return time_in_tower(workload) / (time_in_layers(workload) + time_in_tower(workload));
}

}  // namespace ftune
