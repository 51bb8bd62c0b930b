// The kto section, and what it means for the rest of a recipe.
#include "recipe/objectives/objectives.hpp"
#include "support/error.hpp"

namespace ftune::recipe {
namespace {

Section section() {
  using Kto = KtoRecipe;
  constexpr auto kto = [](auto& recipe) -> auto& { return recipe.kto.value(); };
  return {
      .name = "kto",
      .help =
          "For `ftune kto`, which needs no such section: learn from replies that are labelled "
          "good or bad, with TRL's names and formulas.",
      .keys =
          {
              key("loss_type", kto, &Kto::loss_type, choice<KtoLoss>({"kto", "apo_zero_unpaired"}),
                  "apo_zero_unpaired has no baseline, which saves two forward passes."),
              key("beta", kto, &Kto::beta, real(positive),
                  "Scales the rewards; a higher value keeps the model nearer the reference."),
              key("desirable_weight", kto, &Kto::desirable_weight, real(positive),
                  "The weight of a good reply's loss."),
              key("undesirable_weight", kto, &Kto::undesirable_weight, real(positive),
                  "The weight of a bad reply's loss. Raise that of the rarer kind."),
          },
      .switch_on = [](Recipe& recipe) { recipe.kto.emplace(); },
      .is_on = [](const Recipe& recipe) { return recipe.kto.has_value(); },
      .blank_means_on = true};
}

ObjectiveDeclaration declare(const Recipe& recipe) {
  return {.name = "kto",
          .title = "KTO",
          .learns_from = "good and bad replies",
          .rows = RowKind::labelled,
          .swaps_replies = recipe.kto.value().loss_type == KtoLoss::kto,
          .reference = ReferenceUse::always,
          .why_no_dropout = "compares the model with its reference",
          .adapter_lr = 5e-6,
          .all_weights_lr = 1e-6,
          .headline = {"loss", "Loss on the step's examples", "loss {:.4f}"},
          .metrics = {{"reward_accuracy", "Share of replies on their side of the baseline",
                       "accuracy {:.0f}%", 100},
                      {"reward_margin", "Margin of good replies over bad", "margin {:.3g}"},
                      {"kl", "KL from the reference", "KL {:.2g}"}},
          .validation = {"val_loss", "Validation loss", "val loss {:.4f}"},
          .validation_metrics = {
              {"val_reward_accuracy", "Share of validation replies on their side of the baseline",
               "val accuracy {:.0f}%", 100},
              {"val_reward_margin", "Validation margin"}}};
}

void settle(Recipe& recipe, const PlaceOf& place) {
  require_judged_replies(recipe, place);
  if (recipe.kto.value().loss_type == KtoLoss::kto &&
      recipe.step_scheduler.global_batch_size == 1) {
    throw InputError(
        "{}: step_scheduler.global_batch_size is 1, but KTO's baseline joins each prompt to "
        "another "
        "reply of its step; raise it, or set kto.loss_type to apo_zero_unpaired",
        place("step_scheduler", "global_batch_size"));
  }
}

}  // namespace

ObjectiveKeys kto_keys() { return {section(), declare, settle}; }

}  // namespace ftune::recipe
