#include "optim/optimizer.hpp"

#include <limits>
#include <vector>

namespace ftune {
namespace {

constexpr std::int64_t kLargestPage = 2 << 20;  // Of pinned memory.

std::vector<optim::TrainedTensor> trained(std::span<const Parameter> parameters,
                                          const OptimizerRecipe& recipe,
                                          const Parallelism& parallelism = {}) {
  std::vector<optim::TrainedTensor> tensors;
  for (const Parameter& parameter : parameters) {
    if (!parameter.gradient.defined()) continue;
    const auto flat = [](const Tensor& tensor) {
      return tensor.dim() > 2 ? tensor.flatten(1) : tensor;
    };
    tensors.push_back(
        {.name = parameter.name,
         .value = flat(parameter.value),
         .master = flat(parameter.remainder.defined() ? parameter.remainder : parameter.master),
         .gradient = flat(parameter.gradient),
         // As in transformers' Trainer.
         .decays =
             parameter.role != Parameter::Role::bias && parameter.role != Parameter::Role::norm,
         .eight_bit = recipe.name == OptimizerName::adamw_8bit &&
                      parameter.role != Parameter::Role::embedding &&
                      parameter.role != Parameter::Role::token_rows,
         .shard = parameter.shard,
         .partition = parallelism.partition_of(parameter.unit),
         .additions = parameter.additions,
         .bf16_moments = parameter.bf16_moments,
         .moments_on_host =
             parameter.offloads_state && parallelism.state_offload.has_optimizer(parameter.unit)});
  }
  return tensors;
}

// Replicas have the same gradients, and so reach the same verdict unaided.
optim::AllReduce all_reduce_for(const Parallelism& parallelism) {
  if (!parallelism.sharded) return {};
  return [world = parallelism.world](const Tensor& number) { world.all_reduce(number); };
}

}  // namespace

Optimizer::Optimizer(std::span<const Parameter> parameters, const OptimizerRecipe& recipe,
                     const Parallelism& parallelism)
    : recipe_(recipe),
      first_device_(parameters.front().value.device()),
      adamw_(trained(parameters, recipe, parallelism), all_reduce_for(parallelism)) {}

std::int64_t Optimizer::state_bytes(std::span<const Parameter> parameters,
                                    const OptimizerRecipe& recipe) {
  std::int64_t bytes = 0;
  for (const optim::TrainedTensor& tensor : trained(parameters, recipe)) {
    bytes += optim::AdamW::state_bytes(tensor);
  }
  return bytes;
}

Optimizer::Offloadable Optimizer::offloadable(const Parameter& parameter,
                                              const OptimizerRecipe& recipe) {
  if (!parameter.offloads_state) return {};
  const optim::TrainedTensor tensor = trained({&parameter, 1}, recipe).front();
  const auto bytes_of = [](const Tensor& held) { return held.numel() * held.element_size(); };
  const auto pinned = [](std::int64_t bytes) { return round_up(bytes, kLargestPage); };
  const std::int64_t master =
      parameter.master.is_same(parameter.value) ? 0 : bytes_of(tensor.master);
  const std::int64_t moment = optim::Moment::value_bytes(tensor);
  const std::int64_t gradient = tensor.additions.defined() ? bytes_of(tensor.gradient) : 0;
  return {.optimizer = master + 2 * moment,
          .gradient = gradient,
          .optimizer_on_host = pinned(master) + 2 * pinned(moment),
          .gradient_on_host = pinned(gradient)};
}

optim::Verdict Optimizer::update(double rate, const Tensor& loss) const {
  constexpr double kNoLimit = std::numeric_limits<double>::infinity();
  return adamw_.update({.rate = rate,
                        .beta1 = recipe_.betas[0],
                        .beta2 = recipe_.betas[1],
                        .epsilon = recipe_.eps,
                        .weight_decay = recipe_.weight_decay},
                       recipe_.max_grad_norm.value_or(kNoLimit), loss);
}

}  // namespace ftune
