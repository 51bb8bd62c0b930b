#include "objectives/dpo/pair_loss.hpp"

#include <algorithm>
#include <cmath>

#include "support/error.hpp"

namespace ftune {
namespace {

// A function's value at one point, and its derivative there.
struct Curve {
  double value;
  double slope;
};

// −log σ(x)
Curve logistic_loss(double x) {
  return {std::max(-x, 0.0) + std::log1p(std::exp(-std::abs(x))), -sigmoid(-x)};
}

// The same with weights for the label as it is, and for its opposite.
Curve logistic_loss(double x, double as_labelled, double flipped) {
  const Curve right = logistic_loss(x);
  const Curve wrong = logistic_loss(-x);
  return {as_labelled * right.value + flipped * wrong.value,
          as_labelled * right.slope - flipped * wrong.slope};
}

Curve sigmoid_curve(double x) { return {sigmoid(x), sigmoid(x) * sigmoid(-x)}; }

// log(p / (1 − p)), from log p. A reply that is certain, to fp32, stays finite.
Curve log_odds(double log_p) {
  constexpr double kNearlyCertain = -1e-12;
  const double rest = -std::expm1(std::min(log_p, kNearlyCertain));
  return {log_p - std::log(rest), 1 / rest};
}

// For a loss on a difference, which has these derivatives by the chosen and the rejected sum.
PairTerm on_difference(Curve loss, double by_chosen, double by_rejected) {
  return {loss.value, loss.slope * by_chosen, loss.slope * by_rejected};
}

}  // namespace

PairLoss::PairLoss(const DpoRecipe& recipe, std::span<const ScoredPair> pairs)
    : recipe_(&recipe), pairs_(static_cast<double>(pairs.size())) {
  for (std::size_t i = 0; i < recipe.loss_type.size(); ++i)
    weights_.emplace_back(recipe.loss_type[i],
                          recipe.loss_weights.empty() ? 1 : recipe.loss_weights[i]);
  if (recipe.cpo_alpha > 0) weights_.emplace_back(DpoLoss::sft, recipe.cpo_alpha);
  for (const ScoredPair& pair : pairs) {
    chosen_tokens_ += pair.chosen.count / pairs_;
    whole_tokens_ += pair.whole.count / pairs_;
  }
}

bool PairLoss::reads_whole(const DpoRecipe& recipe) {
  return std::ranges::count(recipe.loss_type, DpoLoss::orpo) > 0;
}

PairTerm PairLoss::term(DpoLoss type, const ScoredPair& pair) const {
  const auto& [chosen, rejected, whole] = pair;
  const double beta = recipe_->beta;
  const double epsilon = recipe_->label_smoothing;
  const double margin = beta * (chosen.log_ratio() - rejected.log_ratio());
  const double gap_by_token =
      chosen.log_ratio() / chosen.count - rejected.log_ratio() / rejected.count;
  const auto on_margin = [&](Curve loss) { return on_difference(loss, beta, -beta); };
  const auto on_means = [&](Curve loss, double scale) {
    return on_difference(loss, scale / chosen.count, -scale / rejected.count);
  };

  switch (type) {
    case DpoLoss::sigmoid: return on_margin(logistic_loss(margin));
    case DpoLoss::sigmoid_norm: return on_means(logistic_loss(beta * gap_by_token), beta);
    case DpoLoss::hinge: return on_margin(margin >= 1 ? Curve{0, 0} : Curve{1 - margin, -1});
    case DpoLoss::ipo: {
      const double miss = gap_by_token - 1 / (2 * beta);
      return on_means({miss * miss, 2 * miss}, 1);
    }
    case DpoLoss::robust: {
      const double unbiased = 1 / (1 - 2 * epsilon);
      return on_margin(logistic_loss(margin, (1 - epsilon) * unbiased, -epsilon * unbiased));
    }
    case DpoLoss::apo_zero: {
      const Curve up = sigmoid_curve(-beta * chosen.log_ratio());
      const Curve down = sigmoid_curve(beta * rejected.log_ratio());
      return {up.value + down.value, -beta * up.slope, beta * down.slope};
    }
    case DpoLoss::apo_down: {
      const Curve down = sigmoid_curve(beta * chosen.log_ratio());
      const Curve apart = sigmoid_curve(-margin);
      return {down.value + apart.value, beta * (down.slope - apart.slope), beta * apart.slope};
    }
    case DpoLoss::orpo: {
      const Curve better = log_odds(chosen.mean());
      const Curve worse = log_odds(rejected.mean());
      const Curve ratio = logistic_loss(better.value - worse.value, beta, 0);
      PairTerm both =
          on_difference(ratio, better.slope / chosen.count, -worse.slope / rejected.count);
      both.loss -= whole.sum / whole_tokens_;
      both.by_whole = -1 / whole_tokens_;
      return both;
    }
    case DpoLoss::simpo: {
      const double lead = beta * (chosen.mean() - rejected.mean()) - recipe_->simpo_gamma;
      return on_means(logistic_loss(lead, 1 - epsilon, epsilon), beta);
    }
    case DpoLoss::sft: return {-chosen.sum / chosen_tokens_, -1 / chosen_tokens_};
  }
  throw Error("there is no loss number {}", fmt::underlying(type));
}

PairTerm PairLoss::term(const ScoredPair& pair) const {
  PairTerm sum;
  for (const auto& [type, weight] : weights_) {
    const PairTerm one = term(type, pair);
    const double share = weight / pairs_;
    sum.loss += share * one.loss;
    sum.by_chosen += share * one.by_chosen;
    sum.by_rejected += share * one.by_rejected;
    sum.by_whole += share * one.by_whole;
  }
  return sum;
}

double PairLoss::total(std::span<const ScoredPair> pairs) const {
  double loss = 0;
  for (const ScoredPair& pair : pairs) loss += term(pair).loss;
  return loss;
}

RewardMetrics measure_rewards(std::span<const ScoredPair> pairs, double beta, bool has_reference) {
  const auto reward = [&](const ScoredTokens& reply) {
    return beta * (has_reference ? reply.log_ratio() : reply.mean());
  };
  RewardMetrics sums{0, 0, 0};
  for (const ScoredPair& pair : pairs) {
    sums.accuracy += reward(pair.chosen) > reward(pair.rejected) ? 1 : 0;
    sums.chosen += reward(pair.chosen);
    sums.rejected += reward(pair.rejected);
  }
  const auto count = static_cast<double>(pairs.size());
  return {sums.accuracy / count, sums.chosen / count, sums.rejected / count};
}

}  // namespace ftune
