#pragma once

#include <span>

#include "ops/adamw.hpp"
#include "recipe/recipe.hpp"
#include "tensor/parameter.hpp"

namespace ftune {

// The recipe's optimizer, over the parameters that have gradients.
class Optimizer {
 public:
  Optimizer(std::span<const Parameter> parameters, const OptimizerRecipe& recipe);

  // Applies the gradients and zeroes them. A step that isn't finite never reaches the weights or
  // the moments. `loss` is the step's: an fp64 scalar on the device.
  ops::Verdict update(double rate, const Tensor& loss) const;

 private:
  OptimizerRecipe recipe_;
  ops::AdamW adamw_;
};

}  // namespace ftune
