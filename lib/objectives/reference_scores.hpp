#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "objectives/reference_policy.hpp"
#include "setup/setup.hpp"

namespace ftune {

// The reference policy, and the log-probability that it gives each example's reply. That is
// computed when the example first comes, and kept.
class ReferenceScores {
 public:
  // `saved` is as for ReferencePolicy. The setup must outlive it.
  ReferenceScores(const Setup& setup, const Model& model, const std::optional<Path>& saved);

  // Of these examples of one of the setup's data sets. Unless all are known, it has `score` give
  // them with the reference standing in for the model.
  std::vector<double> of(const Dataset& dataset, std::span<const std::int64_t> indices,
                         const std::function<std::vector<double>()>& score);

  const ReferencePolicy& policy() const { return policy_; }

  // What a checkpoint holds of it. A training example's score is among that, since its rounding
  // depends on the batch that it first came in.
  OutputFile file() const;

 private:
  const Datasets* data_;
  ReferencePolicy policy_;
  NamedTensor training_;  // fp64 [examples] on the host, as is the next; NaN where unknown.
  Tensor validation_;
};

}  // namespace ftune
