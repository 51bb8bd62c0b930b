#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

struct Step {
  std::int64_t number = 0;
  Tensor loss_scale;  // An fp32 scalar on the device, by which gradients are to be multiplied.
};

struct StepLoss {
  Tensor loss;  // An fp64 scalar on the device.
  std::int64_t tokens = 0;
  std::int64_t target_tokens = 0;
};

struct Fault {
  std::string source;  // "train.jsonl:12"
  std::string place;
};

// What is being learnt. The training loop knows nothing else about it.
class Objective {
 public:
  virtual ~Objective() = default;

  // Runs the batches of `step`, and adds the gradient of its loss to the model's.
  virtual StepLoss accumulate(const Engine& engine, const Step& step) const = 0;

  // Runs the step's examples again, one by one, for those that give something that isn't finite.
  virtual std::vector<Fault> find_faults(const Engine& engine, const Step& step) const = 0;
  virtual std::vector<std::string> sources(std::int64_t step) const = 0;

  // The validation loss, if there is anything to validate on.
  virtual std::optional<double> validate(const Engine& engine) const = 0;
};

}  // namespace ftune
