#include "recipe/objectives/objectives.hpp"

#include <algorithm>

#include "recipe/sources.hpp"
#include "support/error.hpp"

namespace ftune {
namespace recipe {
namespace {

const ObjectiveKeys* keys_of(const Recipe& recipe) {
  const auto found = std::ranges::find_if(
      objectives(), [&](const ObjectiveKeys& keys) { return keys.section.is_on(recipe); });
  return found == objectives().end() ? nullptr : &*found;
}

void require_replies(const DatasetRecipe& data, std::string_view section, const PlaceOf& place) {
  if (data.format != DatasetFormat::prompt) return;
  throw InputError(
      "{}: {}.format is prompt, which has no reply to learn from; use `ftune grpo`, or a format "
      "such as completion",
      place(section, "format"), section);
}

void require_judged_replies(const DatasetRecipe& data, std::string_view section,
                            std::string_view title, const PlaceOf& place) {
  if (data.format != DatasetFormat::automatic) {
    throw InputError("{}: {} tells a row's format from its columns, so {}.format must be auto",
                     place(section, "format"), title, section);
  }
  if (data.train_on == TrainOn::all || data.train_on == TrainOn::each_turn) {
    throw InputError("{}: {} judges whole replies, so {}.train_on must be assistant or last_turn",
                     place(section, "train_on"), title, section);
  }
}

// Two replies to one prompt would lose different parts of it.
void require_whole_prompts(const Recipe& recipe, const PlaceOf& place) {
  const ObjectiveDeclaration objective = objective_of(recipe);
  const auto cuts = [](const DatasetRecipe& data) {
    return data.truncate_history || data.too_long == TooLong::truncate_left;
  };
  if (objective.rows == RowKind::examples || std::ranges::none_of(all_sources(recipe), cuts))
    return;
  throw InputError(
      "{}: {} never cuts a prompt's start. Leave out truncate_history and too_long: truncate_left",
      place("dataset", ""), objective.title);
}

}  // namespace

void require_judged_replies(const Recipe& recipe, const PlaceOf& place) {
  const std::string_view title = objective_of(recipe).title;
  require_judged_replies(recipe.dataset, "dataset", title, place);
  if (const auto& validation = recipe.validation_dataset)
    require_judged_replies(validation->dataset, "validation_dataset", title, place);
}

const std::vector<ObjectiveKeys>& objectives() {
  static const std::vector<ObjectiveKeys> all{grpo_keys(), dpo_keys(), kto_keys(), distill_keys()};
  return all;
}

const ObjectiveKeys* find_objective(std::string_view name) {
  const auto found = std::ranges::find_if(
      objectives(), [&](const ObjectiveKeys& keys) { return keys.section.name == name; });
  return found == objectives().end() ? nullptr : &*found;
}

void settle_objective(Recipe& recipe, const PlaceOf& place) {
  const ObjectiveKeys* const own = keys_of(recipe);
  if (own == nullptr) {
    require_replies(recipe.dataset, "dataset", place);
    if (const auto& validation = recipe.validation_dataset)
      require_replies(validation->dataset, "validation_dataset", place);
    return;
  }
  for (const ObjectiveKeys& other : objectives()) {
    if (&other == own || !other.section.is_on(recipe)) continue;
    throw InputError("{}: the recipe has a {} section and a {} section; keep one",
                     place(other.section.name, ""), own->section.name, other.section.name);
  }
  if (recipe.mtp || recipe.neftune) {
    const std::string_view section = recipe.mtp ? "mtp" : "neftune";
    throw InputError("{0}: the {1} section is for SFT, not {2}; remove it, or pass --{1}=false",
                     place(section, ""), section, own->declare(recipe).title);
  }
  require_whole_prompts(recipe, place);
  own->settle(recipe, place);
}

std::vector<IdleKey> idle_in_objective(const Recipe& recipe) {
  const ObjectiveKeys* const own = keys_of(recipe);
  return own != nullptr && own->idle_keys != nullptr ? own->idle_keys(recipe)
                                                     : std::vector<IdleKey>();
}

}  // namespace recipe

ObjectiveDeclaration objective_of(const Recipe& recipe) {
  if (const auto* keys = recipe::keys_of(recipe)) return keys->declare(recipe);
  std::vector<Metric> metrics;
  if (recipe.mtp) metrics.push_back({"mtp_loss", "Multi-token prediction loss", "mtp {:.4f}"});
  return {.name = "sft",
          .title = "SFT",
          .learns_from = "examples",
          .adapter_lr = 2e-4,
          .all_weights_lr = 2e-5,
          .headline = {"loss", "Loss on the step's examples", "loss {:.4f}"},
          .metrics = metrics,
          .validation = {"val_loss", "Validation loss", "val loss {:.4f}"}};
}

std::vector<ProgramRecipe*> tools_in(Recipe& recipe) {
  std::vector<ProgramRecipe*> programs;
  if (!recipe.grpo) return programs;
  for (ProgramRecipe& tool : recipe.grpo->tools) programs.push_back(&tool);
  if (recipe.grpo->environment) programs.push_back(&*recipe.grpo->environment);
  return programs;
}

std::span<RewardRecipe> rewards_in(Recipe& recipe) {
  return recipe.grpo ? std::span(recipe.grpo->rewards) : std::span<RewardRecipe>();
}

std::string* teacher_in(Recipe& recipe) {
  return recipe.distill ? &recipe.distill->teacher : nullptr;
}

}  // namespace ftune
