// What the host does about the device's verdict on a step.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "engine/engine.hpp"

namespace ftune {

// Runs the batch forward and backward, and names the first operation whose result isn't finite, as
// in "model.layers.3.mlp, activation (backward)". Leaves the gradients zero. `observer` is called
// before each result is looked at. All ranks must ask, of the same batch.
std::optional<std::string> find_fault(const Engine& engine, const Batch& batch,
                                      const ops::Slopes& slopes, const Observer& observer = {});

// Tells when a finite value stands far above those just before it.
class SpikeDetector {
 public:
  // It says nothing until it has seen `fewest` values.
  SpikeDetector(double factor, std::size_t fewest = 8) : factor_(factor), fewest_(fewest) {}

  // The recent median, if `value` is more than `factor` times that.
  std::optional<double> add(double value);

 private:
  double factor_;
  std::size_t fewest_;
  std::deque<double> recent_;
};

}  // namespace ftune
