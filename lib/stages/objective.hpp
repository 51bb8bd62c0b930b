#pragma once

#include <cstdint>
#include <optional>

#include "model/model.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

struct StepLoss {
  Tensor loss;  // An fp64 scalar on the device.
  std::int64_t tokens = 0;
  std::int64_t target_tokens = 0;
};

// What is being learnt. The training loop knows nothing else about it.
class Objective {
 public:
  virtual ~Objective() = default;

  // Runs the batches of `step`, and adds the gradient of its loss to the model's.
  virtual StepLoss accumulate(const Model& model, std::int64_t step) const = 0;

  // The validation loss, if there is anything to validate on.
  virtual std::optional<double> validate(const Model& model) const = 0;
};

}  // namespace ftune
