#include "recipe/scores.hpp"

#include <algorithm>

#include "recipe/objectives/declaration.hpp"

namespace ftune {

std::vector<Score> scores_of(const Recipe& recipe) {
  const ObjectiveDeclaration objective = objective_of(recipe);
  std::vector<Score> scores{{std::string(objective.validation.field), objective.higher_is_better}};
  for (const Metric& metric : objective.validation_metrics)
    scores.push_back({std::string(metric.field), /*higher_is_better=*/true});
  for (const RewardRecipe& metric : recipe.evaluation.metrics) scores.push_back(score_of(metric));
  return scores;
}

// As a reward, one with a negative weight is a penalty.
Score score_of(const RewardRecipe& metric) { return {"val_" + metric.name, metric.weight >= 0}; }

Score deciding_score(const Recipe& recipe) {
  const std::vector<Score> scores = scores_of(recipe);
  const auto named = std::ranges::find(scores, recipe.evaluation.best_by, &Score::field);
  return named == scores.end() ? scores.front() : *named;
}

}  // namespace ftune
