// What a validation measures, and which of those figures chooses the best step.
#pragma once

#include <string>
#include <vector>

#include "recipe/recipe.hpp"

namespace ftune {

// Where a task metric finds a row's own reply, unless it names another column.
inline constexpr const char* kOwnReplyColumn = "own_reply";

struct Score {
  std::string field;  // Of metrics.jsonl.
  bool higher_is_better = false;

  bool prefers(double value, double other) const {
    return higher_is_better ? value > other : value < other;
  }
};

// The objective's own come first, and then the task metrics.
std::vector<Score> scores_of(const Recipe& recipe);
Score score_of(const RewardRecipe& metric);

// The one that evaluation.best_by names.
Score deciding_score(const Recipe& recipe);

}  // namespace ftune
