#include "engine/optimizer.hpp"

#include <limits>
#include <vector>

namespace ftune {
namespace {

std::vector<ops::TrainedTensor> with_moments(std::span<const Parameter> parameters) {
  std::vector<ops::TrainedTensor> tensors;
  for (const Parameter& parameter : parameters) {
    const Tensor& gradient = parameter.gradient;
    if (!gradient.defined()) continue;
    tensors.push_back({.value = parameter.value,
                       .master = parameter.master,
                       .gradient = gradient,
                       .mean = gradient.new_zeros(gradient.sizes()),
                       .square = gradient.new_zeros(gradient.sizes()),
                       // As in transformers' Trainer.
                       .decays = parameter.role != Parameter::Role::bias &&
                                 parameter.role != Parameter::Role::norm});
  }
  return tensors;
}

}  // namespace

Optimizer::Optimizer(std::span<const Parameter> parameters, const OptimizerRecipe& recipe)
    : recipe_(recipe), adamw_(with_moments(parameters)) {}

ops::Verdict Optimizer::update(double rate, const Tensor& loss) const {
  constexpr double kNoLimit = std::numeric_limits<double>::infinity();
  return adamw_.update({.rate = rate,
                        .beta1 = recipe_.betas[0],
                        .beta2 = recipe_.betas[1],
                        .epsilon = recipe_.eps,
                        .weight_decay = recipe_.weight_decay,
                        .max_gradient_norm = recipe_.max_grad_norm.value_or(kNoLimit)},
                       loss);
}

}  // namespace ftune
