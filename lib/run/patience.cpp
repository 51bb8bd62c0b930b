#include "run/patience.hpp"

#include "recipe/scores.hpp"
#include "support/json.hpp"

namespace ftune {

bool is_out_of_patience(const Recipe& recipe, const RunRecord& record, std::string_view metrics) {
  const std::optional<BestStep>& best = record.best;
  if (!recipe.evaluation.patience || !best || record.owes_validation ||
      best->metric != deciding_score(recipe).field)
    return false;
  std::int64_t since_best = 0;
  while (!metrics.empty()) {
    const std::size_t start = metrics.rfind('\n', metrics.size() - 2) + 1;
    const Json line = Json::parse(metrics.substr(start));
    if (line.at("step") <= best->step) break;
    if (line.contains(best->metric)) ++since_best;
    metrics = metrics.substr(0, start);
  }
  return since_best >= *recipe.evaluation.patience;
}

}  // namespace ftune
