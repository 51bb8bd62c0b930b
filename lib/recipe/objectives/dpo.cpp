// The dpo section, and what it means for the rest of a recipe.
#include "recipe/objectives/objectives.hpp"
#include "support/error.hpp"

namespace ftune::recipe {
namespace {

Section section() {
  constexpr auto dpo = [](auto& recipe) -> auto& { return recipe.dpo.value(); };
  return {.name = "dpo",
          .help =
              "For `ftune dpo`, which needs no such section: learn from preferences, with TRL's "
              "names and formulas.",
          .keys = {key("loss_type", dpo, &DpoRecipe::loss_type, choice<DpoLoss>({"sigmoid"}),
                       "The loss on a pair's margin."),
                   key("beta", dpo, &DpoRecipe::beta, real(positive),
                       "Scales the margin; a higher value keeps the model nearer the reference.")},
          .switch_on = [](Recipe& recipe) { recipe.dpo.emplace(); },
          .is_on = [](const Recipe& recipe) { return recipe.dpo.has_value(); },
          .blank_means_on = true};
}

ObjectiveDeclaration declare(const Recipe& /*recipe*/) {
  return {.name = "dpo",
          .title = "DPO",
          .learns_from = "preferences",
          .rows = RowKind::pairs,
          .row_noun = "pair",
          .batch_noun = "pair",
          .examples_per_row = 2,
          .reference = ReferenceUse::always,
          .why_no_dropout = "compares the model with its reference",
          .adapter_lr = 5e-6,
          .all_weights_lr = 1e-6,
          .headline = {"loss", "Loss on the step's pairs", "loss {:.4f}"},
          .metrics = {{"reward_accuracy", "Share of pairs ranked right", "accuracy {:.0f}%", 100},
                      {"reward_margin", "Mean margin", "margin {:.3g}"}},
          .validation = {"val_loss", "Validation loss", "val loss {:.4f}"}};
}

void check_dataset(const DatasetRecipe& data, std::string_view section, const PlaceOf& place) {
  if (data.format != DatasetFormat::automatic) {
    throw InputError("{}: DPO reads prompt, chosen and rejected, so {}.format must be auto",
                     place(section, "format"), section);
  }
  if (data.train_on == TrainOn::all || data.train_on == TrainOn::each_turn) {
    throw InputError("{}: DPO compares two replies, so {}.train_on must be assistant or last_turn",
                     place(section, "train_on"), section);
  }
}

void settle(Recipe& recipe, const PlaceOf& place) {
  check_dataset(recipe.dataset, "dataset", place);
  if (const auto& validation = recipe.validation_dataset)
    check_dataset(validation->dataset, "validation_dataset", place);
}

}  // namespace

ObjectiveKeys dpo_keys() { return {section(), declare, settle}; }

}  // namespace ftune::recipe
