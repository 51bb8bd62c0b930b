// GRPO's loss on completions that are already sampled and rewarded. For each token, with A its
// completion's advantage, ρ = p / p_old and d = log p_reference − log p:
//
//     ℓ = −c·min(ρ·A, clamp(ρ, 1 − ε, 1 + ε_high)·A) + β·(eᵈ − d − 1)
//
// c is 1, or with the correction for the sampler (truncated importance sampling) min(p_old /
// p_sampled, 3). In place of the minimum, CISPO has min(ρ, ε_high)·A·log p, whose first factor is a
// constant, and SAPO has 4/τ·σ(τ·(ρ − 1))·A. The tokens of tools' results have no ℓ.
//
// The loss is Σ w·ℓ. The weight w is what sets the loss types apart, and follows from the whole
// step's lengths, so no loss depends on how a step is cut.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "objectives/grpo/round.hpp"
#include "objectives/objective.hpp"
#include "objectives/reference_policy.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

// Every rank has the whole round. They share its passes out, and pool the log-probabilities.
class PolicyLoss {
 public:
  // All three must outlive it.
  PolicyLoss(const GrpoRecipe& recipe, const Engine& engine, Round& round);

  // Gives the samples their `reference`, if they lack it.
  void consult(const ReferencePolicy& reference);

  // Adds the loss's gradient to the model's. A round's first call gives the samples their `old`.
  StepLoss accumulate(const Tensor& loss_scale);

  std::vector<Fault> find_faults(const Tensor& loss_scale);

 private:
  struct Member {
    const Group* group;
    Sample* sample;
    double weight;
    std::vector<float> latest;  // Log-probabilities, from the last pass.
  };
  using Members = std::span<Member>;
  struct Terms;
  class Targets;

  void prefetch(Members members) const;
  Batch batch_of(Members members) const;
  ops::TokenGradients gradients_of(Members members, const Tensor& loss_scale) const;
  std::vector<Members> own_micro_batches(Members members) const;
  // Sets each member's `latest`, given what this rank's micro-batches gave.
  void pool(Members members, const std::vector<Tensor>& own) const;
  void train(Members members, const Tensor& loss_scale) const;
  void score(Members members) const;
  void score_for_sequence_ratios();
  void measure(StepLoss& result);

  Members trained() { return std::span(members_).first(trained_count_); }
  Members watched() { return std::span(members_).subspan(trained_count_); }

  const GrpoRecipe* recipe_;
  const Engine* engine_;
  Round* round_;
  // First those that have a gradient. The rest need no pass at all, unless the KL is watched.
  std::vector<Member> members_;
  std::int64_t trained_count_ = 0;
  std::int64_t tokens_ = 0;
  std::int64_t unmasked_tokens_ = 0;
};

}  // namespace ftune
