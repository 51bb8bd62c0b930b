#include "report/summary.hpp"

#include <array>

#include "recipe/objectives/declaration.hpp"
#include "recipe/scores.hpp"
#include "support/json.hpp"

namespace ftune {

void write_summary(const Path& file, const RunSummary& summary, RunState state,
                   const Recipe& recipe) {
  constexpr std::array kStates{"training", "stopped", "failed", "finished"};
  Json directions = Json::object();
  for (const Score& score : scores_of(recipe)) directions[score.field] = score.higher_is_better;
  write_json(file, {{"state", kStates.at(static_cast<std::size_t>(state))},
                    {"method", objective_of(recipe).name},
                    {"base_model", summary.base_model},
                    {"tuning", summary.tuning},
                    {"device", summary.device},
                    {"total_steps", summary.total_steps},
                    {"examples", summary.examples},
                    {"tokens", summary.tokens},
                    {"validation_examples", summary.validation_examples},
                    {"planned_bytes", summary.planned_bytes},
                    {"budget_bytes", summary.budget_bytes},
                    {"higher_is_better", directions},
                    {"best_by", deciding_score(recipe).field},
                    {"best_step", summary.best_step > 0 ? Json(summary.best_step) : Json()}});
}

bool is_still_training(const Path& file) {
  if (!is_regular_file(file)) return false;
  const Json json = Json::parse(read_file(file), nullptr, /*allow_exceptions=*/false);
  return json.is_object() && json.value("state", Json()) == "training";
}

RunSummary read_summary(const Path& file) {
  const Json json = read_json(file);
  return {.base_model = json.at("base_model"),
          .tuning = json.at("tuning"),
          .device = json.at("device"),
          .total_steps = json.at("total_steps"),
          .examples = json.at("examples"),
          .tokens = json.at("tokens"),
          .validation_examples = json.at("validation_examples"),
          .planned_bytes = json.at("planned_bytes"),
          .budget_bytes = json.at("budget_bytes")};
}

}  // namespace ftune
