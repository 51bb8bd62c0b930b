#include "recipe/evaluation_keys.hpp"

#include <algorithm>
#include <string>

#include <fmt/ranges.h>

#include "recipe/reward_list.hpp"
#include "recipe/scalars.hpp"
#include "recipe/scores.hpp"
#include "support/error.hpp"

namespace ftune::recipe {

Section evaluation_section() {
  using Evaluation = EvaluationRecipe;
  constexpr auto evaluation = [](auto& recipe) -> auto& { return recipe.evaluation; };
  return {
      .name = "evaluation",
      .help = "What a validation measures, and what follows from it; see docs/evaluation.md.",
      .keys = {
          key("metrics", evaluation, &Evaluation::metrics, metric_list(),
              "Rewards that score a greedy reply to each validation row, by default against the "
              "row's own reply. Each is reported as val_NAME."),
          key("max_new_tokens", evaluation, &Evaluation::max_new_tokens, nullable(whole(1), "auto"),
              "The longest such reply; auto is twice the rows' longest own, and at least 16."),
          key("limit", evaluation, &Evaluation::limit, nullable(whole(1)),
              "Reply to only this many validation rows, evenly spread."),
          key("best_by", evaluation, &Evaluation::best_by, text(),
              "The val_ field that chooses best/; auto is val_loss, and in GRPO val_reward."),
          key("patience", evaluation, &Evaluation::patience, nullable(whole(1)),
              "End the run after this many validations in a row without a new best."),
          key("on_start", evaluation, &Evaluation::on_start, boolean(),
              "Validate before step 1 too."),
      }};
}

void check_evaluation(const Recipe& recipe, const PlaceOf& place) {
  const EvaluationRecipe& evaluation = recipe.evaluation;
  const auto require_rows = [&](bool is_set, std::string_view key) {
    if (!is_set || recipe.validation_dataset) return;
    throw InputError(
        "{}: evaluation.{} needs rows to validate on; add "
        "`validation_dataset: {{fraction: 0.05}}`, or remove it",
        place("evaluation", key), key);
  };
  require_rows(!evaluation.metrics.empty(), "metrics");
  require_rows(evaluation.patience.has_value(), "patience");

  const ObjectiveDeclaration objective = objective_of(recipe);
  std::vector<std::string> fields;
  const std::vector<RewardRecipe>& rewards = objective.rewards;
  for (const RewardRecipe& reward : rewards) {
    if (!recipe.validation_dataset || !reward.name.starts_with("initial_val_")) continue;
    throw InputError("{}: names such as {} are those of validation scores; rename that reward",
                     place(objective.name, "rewards"), quote(reward.name));
  }
  for (const Score& score : scores_of(recipe)) {
    if (std::ranges::count(fields, score.field) > 0 ||
        std::ranges::count(rewards, score.field, &RewardRecipe::name) > 0) {
      throw InputError("{}: the run already reports {}; give that metric another name",
                       place("evaluation", "metrics"), score.field);
    }
    fields.push_back(score.field);
  }
  if (evaluation.best_by == "auto" || std::ranges::count(fields, evaluation.best_by) > 0) return;
  throw InputError(
      "{}: evaluation.best_by is {}; expected auto or one of {}. evaluation.metrics adds others",
      place("evaluation", "best_by"), quote(evaluation.best_by), fmt::join(fields, ", "));
}

std::vector<IdleKey> idle_in_evaluation(const Recipe& recipe) {
  const EvaluationRecipe& evaluation = recipe.evaluation;
  std::vector<IdleKey> idle;
  if (!recipe.validation_dataset && evaluation.best_by != "auto")
    idle.push_back({"evaluation", "best_by", "there is no validation_dataset"});
  if (!evaluation.metrics.empty()) return idle;
  constexpr std::string_view reason = "evaluation.metrics is empty";
  if (evaluation.max_new_tokens) idle.push_back({"evaluation", "max_new_tokens", reason});
  if (evaluation.limit) idle.push_back({"evaluation", "limit", reason});
  return idle;
}

}  // namespace ftune::recipe
