#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <vector>

#include "data/load.hpp"
#include "data/step_schedule.hpp"
#include "model/model.hpp"
#include "recipe/objectives/declaration.hpp"
#include "recipe/recipe.hpp"
#include "rewards/rewards.hpp"
#include "setup/model_source.hpp"

namespace ftune {

class Agent;

// How many ranks share out each layer's experts: ep_size, or all if there are fewer.
inline std::int64_t expert_ranks(const Recipe& recipe) {
  return std::min(recipe.distributed.ep_size, recipe.distributed.ranks);
}

// All that a run is known by before any weight is loaded. Making one checks the recipe against the
// model, reads the data, and tries the rewards on it.
struct Setup {
  Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose, std::time_t date,
        const World& world, const DataPosition& from = {}, SplitBy split_by = SplitBy::content);
  // For a plan alone, which no ranks will carry out. It fetches no weights.
  Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose, std::time_t date);

  // In either data set. With rollouts, the longest prompt.
  std::int64_t longest_example() const;
  // The most tokens that can't be parted between micro-batches, such as a pair's.
  std::int64_t longest_row() const;
  // The ids that both the model and any teacher have.
  std::int64_t vocabulary() const;
  bool holds_reference() const;
  // Whether the objective or the task metrics need rollouts.
  bool generates() const { return objective.rollouts || data.questions; }
  // In a reply that the task metrics score.
  std::int64_t max_new_tokens() const;

  // With its precision resolved, what it inherits from a trained result filled in, and its batch no
  // longer tied to the ranks.
  Recipe recipe;
  ObjectiveDeclaration objective;
  ModelSource source;
  std::optional<ModelSource> teacher;
  Model meta_model;
  std::time_t started;
  Datasets data;
  std::vector<std::unique_ptr<Rewards>> metrics;  // On rank 0, one for each task metric.
  StepSchedule schedule;
  std::unique_ptr<Rewards> rewards;  // On rank 0, if the objective has any.
  std::shared_ptr<Agent> agent;      // If it has tools or an environment.

 private:
  Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose, std::time_t date,
        const World& world, const DataPosition& from, SplitBy split_by, bool fetches);
};

}  // namespace ftune
