// The losses on a pair of replies, and their derivatives. docs/dpo.md has the formulas.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "objectives/reply_scores.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

// Some tokens, and the sum of their log-probabilities.
struct ScoredTokens {
  double count = 0;
  double sum = 0;
  double reference = 0;  // The same sum under the reference policy, if there is one.

  double mean() const { return sum / count; }
  double log_ratio() const { return sum - reference; }
};

struct ScoredPair {
  ScoredTokens chosen;
  ScoredTokens rejected;
  ScoredTokens whole;  // All of the chosen example, prompt included, if the loss reads that.
};

// A pair's part of the loss, and that part's derivative by each of the pair's sums.
struct PairTerm {
  double loss = 0;
  double by_chosen = 0;
  double by_rejected = 0;
  double by_whole = 0;
};

// The loss of a step, or of a validation set, as a sum over its pairs.
class PairLoss {
 public:
  // Of `pairs`, it reads only the counts. The recipe must outlive it.
  PairLoss(const DpoRecipe& recipe, std::span<const ScoredPair> pairs);

  static bool reads_whole(const DpoRecipe& recipe);

  PairTerm term(const ScoredPair& pair) const;
  double total(std::span<const ScoredPair> pairs) const;

 private:
  PairTerm term(DpoLoss type, const ScoredPair& pair) const;

  const DpoRecipe* recipe_;
  std::vector<std::pair<DpoLoss, double>> weights_;
  double pairs_;
  // Means over the pairs. They make a mean over tokens one over pairs.
  double chosen_tokens_ = 0;
  double whole_tokens_ = 0;
};

// A reward is β times the log-ratio, or without a reference β times the mean log-probability.
RewardMetrics measure_rewards(std::span<const ScoredPair> pairs, double beta, bool has_reference);

}  // namespace ftune
