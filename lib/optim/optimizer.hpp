#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/builder.hpp"
#include "optim/guarded_adamw.hpp"
#include "recipe/recipe.hpp"
#include "tensor/parameter.hpp"

namespace ftune {

// The recipe's optimizer, over the parameters that have gradients.
class Optimizer {
 public:
  Optimizer(std::span<const Parameter> parameters, const OptimizerRecipe& recipe,
            const Parallelism& parallelism = {});

  // Applies the gradients and zeroes them. A step that isn't finite never reaches the weights or
  // the moments. `loss` is the step's: an fp64 scalar on the device.
  optim::Verdict update(double rate, const Tensor& loss) const;

  // What the objective multiplies its gradients by: an fp32 scalar on the first partition.
  Tensor loss_scale() const { return adamw_.loss_scale().to(first_device_); }

  // All that must survive a resume, which copies into these tensors.
  std::vector<NamedTensor> state() const { return adamw_.state(); }

  // What the moments would take. The parameters may be on the meta device.
  static std::int64_t state_bytes(std::span<const Parameter> parameters,
                                  const OptimizerRecipe& recipe);

  // The bytes of a parameter that leave the device under each list of a `StateOffload`, and what
  // they take of the host.
  struct Offloadable {
    std::int64_t optimizer = 0;
    std::int64_t gradient = 0;
    std::int64_t optimizer_on_host = 0;
    std::int64_t gradient_on_host = 0;
  };
  static Offloadable offloadable(const Parameter& parameter, const OptimizerRecipe& recipe);

 private:
  OptimizerRecipe recipe_;
  at::Device first_device_;
  optim::GuardedAdamW adamw_;
};

}  // namespace ftune
