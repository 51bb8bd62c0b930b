// `ftune init`
#include <algorithm>
#include <ctime>
#include <iostream>

#include "planner/destination.hpp"
#include "recipe/load.hpp"
#include "recipe/starter.hpp"
#include "stages/commands.hpp"
#include "stages/init_pictures.hpp"
#include "stages/init_rows.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "weights/config.hpp"

namespace ftune {
namespace {

constexpr const char* kSmallModel = "HuggingFaceTB/SmolLM2-135M-Instruct";
constexpr const char* kSmallSeeingModel = "HuggingFaceTB/SmolVLM-256M-Instruct";

void look_at_data(Starter& starter, const ModelSource& source, bool with_pictures) {
  constexpr std::int64_t kLongest = 32768;
  const std::int64_t limit = std::min(
      kLongest,
      Config(source.base_folder / "config.json").size("max_position_embeddings", kLongest));
  starter.choose("model.max_seq_length", std::to_string(limit));
  suit_rows(starter, source);
  if (with_pictures) admit_pictures(starter, source, limit);
  Recipe recipe = starter.recipe();
  const ModelText text = source.text(std::time(nullptr));
  Datasets data = load_inheriting(recipe, text, source.inheritance);
  if (spare_tiles(starter, source, data)) {
    recipe = starter.recipe();
    data = load_inheriting(recipe, text, source.inheritance);
  }
  const ObjectiveDeclaration objective = objective_of(recipe);
  for (const RecipeChange& change : differences(starter.recipe(), recipe)) {
    if (change.key.starts_with(objective.name)) starter.choose(change.key, change.after);
  }
  const std::int64_t sampled =
      objective.rows == RowKind::prompts ? objective.rollouts.value().max_completion_length : 0;
  std::vector<std::int64_t> lengths(data.train.size(), sampled);
  for (std::int64_t i = 0; i < data.train.size(); ++i) lengths[i] += std::ssize(data.train[i].ids);
  starter.suit(std::move(lengths), limit);
  if (with_pictures) hold_pictures(starter, data, limit);
  suit_evaluation(starter, data);
}

struct Fit {
  bool fits = false;
  std::string remark;
  bool is_slow = false;  // For the weights that it streams.
};

Fit try_plan(const Recipe& recipe, const Destination& destination) {
  const Setup setup(recipe, destination.type, find_model(recipe.model, recipe.lora),
                    Purpose::training, std::time(nullptr));
  try {
    const MemoryPlan memory = plan_memory(setup, destination.targets);
    constexpr double kSlow = 0.35;  // More than recomputing everything costs.
    const bool streams = memory.plan.placement.layers + memory.plan.placement.teacher_layers > 0;
    return {
        true,
        fmt::format("This is {} on {}. On {}, it is planned to take {} of {}.",
                    count_of(setup.schedule.total_steps(), "step"),
                    count_of(setup.data.train.size() / setup.objective.examples_per_row,
                             setup.objective.row_noun),
                    destination.device, human_bytes(memory.peak()), human_bytes(memory.budget())),
        streams && memory.extra_time > kSlow};
  } catch (const InputError& error) {
    return {false, fmt::format("It doesn't fit on {}: {}.", destination.device, error.what())};
  }
}

// Turns to four bits only if it must or would crawl, and if they help: for any teacher first, then
// for both.
Fit make_fit(Starter& starter, const ModelSource& source, const Destination& destination) {
  Fit best = try_plan(starter.recipe(), destination);
  const ObjectiveDeclaration objective = objective_of(starter.recipe());
  std::vector<std::string> keys;
  if (objective.teacher) keys.push_back(fmt::format("{}.teacher_quantization", objective.name));
  if (source.lora && !source.four_bit() && !source.mxfp4) keys.emplace_back("model.quantization");
  Starter packed = starter;
  for (const std::string& key : keys) {
    if (best.fits && !best.is_slow) break;
    packed.choose(key, "nf4",
                  best.fits ? "Frozen weights are held in 4 bits for speed, which changes results. "
                              "Without this they are streamed from the host, which is slow."
                            : "Frozen weights are held in 4 bits, as they don't fit otherwise. "
                              "Remove this on a larger device.");
    Fit smaller = try_plan(packed.recipe(), destination);
    if (!smaller.fits) continue;
    starter = packed;
    best = std::move(smaller);
  }
  return best;
}

}  // namespace

void init(const std::optional<std::string>& model, const std::optional<std::string>& data,
          Overrides overrides) {
  Starter starter(model.value_or(kSmallModel), data, overrides);
  const bool has_data = data || !starter.is_left_open("dataset.path");
  const bool with_pictures = has_data && names_pictures(starter);
  const std::string column = has_data && !with_pictures ? unnamed_picture_column(starter) : "";
  if ((with_pictures || !column.empty()) && !model)
    starter = Starter(kSmallSeeingModel, data, overrides);
  const bool looks = has_data || model;
  const ModelRecipe named = starter.recipe().model;
  if (!looks || !find_model(named).lora) starter.choose_lora();
  if (!has_data) {
    std::cout << starter.text(
        "With --model and --data, `ftune init` suits the settings to both, and to this machine.");
    return;
  }

  const ModelSource source = find_model(named, starter.recipe().lora);
  look_at_data(starter, source, with_pictures || name_picture_column(starter, column, source));
  const Destination destination = destination_of(starter.recipe());
  log::quieten();  // Each plan reads the data again, and would repeat all that was said of it.
  const Fit fit = make_fit(starter, source, destination);
  std::cout << starter.text(fit.remark) << std::flush;
  if (!fit.fits) throw InputError("{} The recipe was printed all the same", fit.remark);
}

}  // namespace ftune
