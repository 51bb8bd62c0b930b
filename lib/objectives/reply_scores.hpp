// What the objectives share that judge a reply by the sum of its targets' log-probabilities.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "engine/engine.hpp"
#include "report/metrics.hpp"

namespace ftune {

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// A batch's log-probabilities on the host, to be taken in order.
class TargetScores {
 public:
  explicit TargetScores(const Tensor& log_probabilities)
      : all_(log_probabilities.cpu()), next_(all_.const_data_ptr<float>()) {}

  double take() { return *next_++; }

 private:
  Tensor all_;
  const float* next_;
};

// From the loss's gradient for each of a batch's targets.
ops::TokenGradients token_gradients(const std::vector<float>& by_target, const Tensor& loss_scale);

// Makes each number the sum of all ranks'.
void add_up_ranks(std::span<double> numbers, const Engine& engine);

// A reply's reward is what the loss takes its worth to be. Whatever wasn't measured is NaN.
struct RewardMetrics {
  double accuracy = NAN;
  double chosen = NAN;    // The mean reward of the better replies,
  double rejected = NAN;  // and of the worse.

  std::vector<NamedValue> of_step() const;
  std::vector<NamedValue> of_validation() const;
};

}  // namespace ftune
