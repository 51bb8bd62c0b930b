#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.hpp"
#include "report/metrics.hpp"
#include "setup/setup.hpp"
#include "tensor/tensor.hpp"
#include "weights/folder.hpp"

namespace ftune {

struct Step {
  std::int64_t number = 0;
  Tensor loss_scale;  // An fp32 scalar on the device, by which gradients are to be multiplied.
  // Asked during work that can take minutes. On a yes, that work throws Abandoned.
  std::function<bool()> abandon = [] { return false; };
};

struct StepLoss {
  Tensor loss;  // An fp64 scalar on the device.
  std::int64_t tokens = 0;
  std::int64_t target_tokens = 0;
  std::vector<NamedValue> metrics;  // Its own.
  std::string completions;          // Lines for completions.jsonl, on rank 0.
};

struct Fault {
  std::string source;  // "train.jsonl:12"
  std::string place;
};

// What is being learnt. With its ObjectiveDeclaration, this is all that the training loop knows of
// it. All ranks make the same calls, and it is for the objective to share the work out.
class Objective {
 public:
  virtual ~Objective() = default;

  // For a model that sees pictures: starts to decode this rank's of `step`, which comes after the
  // one that is about to be taken.
  virtual void look_ahead(const Engine& /*engine*/, std::int64_t /*step*/) const {}

  // Runs the batches of `step`, and adds the gradient of its loss to the model's.
  virtual StepLoss accumulate(const Engine& engine, const Step& step) = 0;

  // Both are about the latest step. The first runs its examples again, one by one, for those that
  // give something that isn't finite.
  virtual std::vector<Fault> find_faults(const Engine& engine, const Step& step) = 0;
  virtual std::vector<std::string> sources(std::int64_t step) const = 0;

  // Whether the weights still give finite results on the examples of an earlier, finite step.
  virtual bool holds_up(const Engine& engine, const Step& earlier) = 0;

  // The score that it declares, on a validation set that exists. Only rank 0 need learn it.
  virtual double validate(const Engine& engine, const Step& step) = 0;
  // What else the latest validation measured.
  virtual std::vector<NamedValue> validation_metrics() const { return {}; }

  // What a checkpoint after `step` must hold for it.
  virtual OutputFolder state_files(std::int64_t /*step*/) const { return {}; }
};

// The recipe's. `saved` is the checkpoint or result that the engine's weights are from, unless they
// are those that the run begins with. The setup and the engine must outlive it.
std::unique_ptr<Objective> make_objective(const Setup& setup, const Engine& engine,
                                          const std::optional<Path>& saved);

}  // namespace ftune
