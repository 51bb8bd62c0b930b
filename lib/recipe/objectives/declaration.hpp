// What an objective says of itself. Data loading, the planner, the training loop, checkpoints and
// reports read this, and name no objective. Its mathematics are in lib/objectives.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"

namespace ftune {

enum class RowKind : std::uint8_t {
  examples,  // With targets.
  prompts,   // With none, and with the row's columns for rewards to read.
  pairs,     // Two examples each: with the chosen reply, and with the rejected one.
  labelled,  // An example whose one reply is desirable or undesirable; a pair gives one of each.
};

// When the reference policy, which is the model as the run began, must be at hand.
enum class ReferenceUse : std::uint8_t { never, in_training, always };

// The two lengths are keys of the objective's section.
struct RolloutNeeds {
  std::int64_t group_size = 1;  // Completions of each prompt. global_batch_size counts them all.
  std::int64_t max_prompt_length = 0;
  std::int64_t max_completion_length = 0;
  std::int64_t max_turns = 0;  // Of an episode with tools; 0 without them.
  std::int64_t max_result_length = 0;
};

// A second model, whose distribution takes the place of each target. `teacher` and
// `teacher_quantization` are keys of the objective's section.
struct TeacherNeeds {
  ModelRecipe model;
  double beta = 0;  // Chooses the divergence; see ops/divergence.hpp.
  double temperature = 1;
};

// A field of metrics.jsonl that is worth showing.
struct Metric {
  std::string_view field;
  std::string_view label;   // In the model card; empty to leave it out.
  std::string_view format;  // In the progress line, as in "loss {:.4f}"; empty to leave it out.
  double format_scale = 1;
};

// The run saves and stops when `metric` passes `most`, which is the value of `key`.
struct MetricLimit {
  Metric metric;
  std::string_view key;
  std::optional<double> most;
};

struct ObjectiveDeclaration {
  std::string_view name;         // Of its command, and of its section if it has one.
  std::string_view title;        // "SFT"
  std::string_view learns_from;  // "examples"

  RowKind rows = RowKind::examples;
  std::string_view row_noun = "example";
  std::string_view batch_noun = "example";  // What global_batch_size counts.
  std::int64_t examples_per_row = 1;        // Neighbours in the data set, which a step takes whole.
  std::int64_t steps_per_batch = 1;
  bool swaps_replies = false;  // Whether it also scores one row's reply after another's prompt.
  // If it can do without replies: changes the recipe for rows that have none, or throws InputError.
  void (*on_bare_prompts)(Recipe&) = nullptr;

  ReferenceUse reference = ReferenceUse::never;
  std::optional<RolloutNeeds> rollouts;
  std::optional<TeacherNeeds> teacher;
  std::vector<RewardRecipe> rewards;
  std::vector<DerivedColumn> derived_columns;  // For the rewards and the environment to read.
  std::vector<ProgramRecipe> tools;
  std::optional<ProgramRecipe> environment;
  // Completes "..., which"; empty if an adapter's dropout applies.
  std::string_view why_no_dropout;

  double adapter_lr = 0;  // What optimizer.lr is by default.
  double all_weights_lr = 0;

  // Tells how training goes. A run in which it is never finite has failed.
  Metric headline;
  std::vector<Metric> metrics;
  // The field with the share of a step that had nothing to teach, if there can be any.
  std::string_view idle_share;
  Metric validation;
  std::vector<Metric> validation_metrics;  // Measured along with that score.
  bool higher_is_better = false;
  MetricLimit limit;
};

// The objective whose section the recipe has, or else SFT.
ObjectiveDeclaration objective_of(const Recipe& recipe);

// The recipe's own, for editing. The second is null without a teacher.
std::span<RewardRecipe> rewards_in(Recipe& recipe);
std::string* teacher_in(Recipe& recipe);
// Its tools and its environment, likewise.
std::vector<ProgramRecipe*> tools_in(Recipe& recipe);

}  // namespace ftune
