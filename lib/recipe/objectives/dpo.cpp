// The dpo section, and what it means for the rest of a recipe.
#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include "recipe/objectives/objectives.hpp"
#include "support/error.hpp"

namespace ftune::recipe {
namespace {

constexpr Range below_half{"from 0 to below 0.5", [](double x) { return x >= 0 && x < 0.5; },
                           R"("minimum": 0, "exclusiveMaximum": 0.5)"};

// One value stands for a list of one, and null for an empty list.
template <typename T>
Type<std::vector<T>> list_of(const Type<T>& one) {
  using Items = std::vector<T>;
  const auto read = [=](const Value& value, const Context& context) -> std::optional<Items> {
    const auto words = names().read(value, context);
    if (!words) return std::nullopt;
    Items items;
    for (const std::string& word : *words) {
      const std::optional<T> item = one.read({.text = word}, context);
      if (!item) return std::nullopt;
      items.push_back(*item);
    }
    return items;
  };
  const auto write = [=](const Items& items) {
    std::vector<std::string> words(items.size());
    std::ranges::transform(items, words.begin(), one.write);
    return words.size() == 1 ? words.front() : fmt::format("[{}]", fmt::join(words, ", "));
  };
  return {one.expected + "; or a list of them", read, write, Shape::list,
          or_word(one_or_list(one.json_schema), "null")};
}

Section section() {
  using Dpo = DpoRecipe;
  constexpr auto dpo = [](auto& recipe) -> auto& { return recipe.dpo.value(); };
  return {
      .name = "dpo",
      .help =
          "For `ftune dpo`, which needs no such section: learn from preferences, with TRL's "
          "names and formulas.",
      .keys =
          {
              key("loss_type", dpo, &Dpo::loss_type,
                  list_of(choice<DpoLoss>({"sigmoid", "sigmoid_norm", "hinge", "ipo", "robust",
                                           "apo_zero", "apo_down", "orpo", "simpo", "sft"})),
                  "The loss, or several to add up, as in [sigmoid, sft]. orpo and simpo need no "
                  "reference."),
              key("loss_weights", dpo, &Dpo::loss_weights, list_of(real(positive)),
                  "A weight for each loss type; without any, all are 1."),
              key("beta", dpo, &Dpo::beta, real(positive),
                  "Scales the margin; a higher value keeps the model nearer the reference. In orpo "
                  "it weighs the odds ratio."),
              key("label_smoothing", dpo, &Dpo::label_smoothing, real(below_half),
                  "For robust and simpo: the share of pairs that are taken to be labelled "
                  "wrongly."),
              key("simpo_gamma", dpo, &Dpo::simpo_gamma, real(non_negative),
                  "The margin that simpo aims past."),
              key("cpo_alpha", dpo, &Dpo::cpo_alpha, real(non_negative),
                  "Adds the sft loss at this weight, as TRL does to simpo."),
          },
      .switch_on = [](Recipe& recipe) { recipe.dpo.emplace(); },
      .is_on = [](const Recipe& recipe) { return recipe.dpo.has_value(); },
      .blank_means_on = true};
}

bool uses(const DpoRecipe& dpo, DpoLoss loss) {
  return std::ranges::count(dpo.loss_type, loss) > 0;
}

// sft needs none, but alone it would have no rewards to report.
bool needs_reference(const DpoRecipe& dpo) {
  std::set<DpoLoss> others(dpo.loss_type.begin(), dpo.loss_type.end());
  const bool has_own_rewards = others.erase(DpoLoss::orpo) + others.erase(DpoLoss::simpo) > 0;
  others.erase(DpoLoss::sft);
  return !others.empty() || !has_own_rewards;
}

ObjectiveDeclaration declare(const Recipe& recipe) {
  return {
      .name = "dpo",
      .title = "DPO",
      .learns_from = "preferences",
      .rows = RowKind::pairs,
      .row_noun = "pair",
      .batch_noun = "pair",
      .examples_per_row = 2,
      .reference = needs_reference(recipe.dpo.value()) ? ReferenceUse::always : ReferenceUse::never,
      .why_no_dropout = "compares the log-probabilities of replies",
      .adapter_lr = 5e-6,
      .all_weights_lr = 1e-6,
      .headline = {"loss", "Loss on the step's pairs", "loss {:.4f}"},
      .metrics = {{"reward_accuracy", "Share of pairs ranked right", "accuracy {:.0f}%", 100},
                  {"reward_margin", "Mean margin", "margin {:.3g}"}},
      .validation = {"val_loss", "Validation loss", "val loss {:.4f}"},
      .validation_metrics = {{"val_reward_accuracy", "Share of validation pairs ranked right",
                              "val accuracy {:.0f}%", 100},
                             {"val_reward_margin", "Mean validation margin"}}};
}

void settle(Recipe& recipe, const PlaceOf& place) {
  require_judged_replies(recipe, place);
  const DpoRecipe& dpo = recipe.dpo.value();
  const std::vector<DpoLoss>& types = dpo.loss_type;
  if (types.empty() || std::set(types.begin(), types.end()).size() < types.size()) {
    throw InputError("{}: dpo.loss_type {}; name each loss once", place("dpo", "loss_type"),
                     types.empty() ? "is empty" : "has a loss twice");
  }
  if (!dpo.loss_weights.empty() && dpo.loss_weights.size() != types.size()) {
    throw InputError(
        "{}: dpo.loss_weights has a length of {}, and dpo.loss_type of {}; give each loss one "
        "weight",
        place("dpo", "loss_weights"), dpo.loss_weights.size(), types.size());
  }
}

std::vector<IdleKey> idle_keys(const Recipe& recipe) {
  const DpoRecipe& dpo = recipe.dpo.value();
  std::vector<IdleKey> idle;
  if (dpo.label_smoothing > 0 && !uses(dpo, DpoLoss::robust) && !uses(dpo, DpoLoss::simpo))
    idle.push_back(
        {"dpo", "label_smoothing", "as in TRL, only the robust and simpo losses read it"});
  if (dpo.simpo_gamma != DpoRecipe().simpo_gamma && !uses(dpo, DpoLoss::simpo))
    idle.push_back({"dpo", "simpo_gamma", "dpo.loss_type has no simpo"});
  return idle;
}

}  // namespace

ObjectiveKeys dpo_keys() { return {section(), declare, settle, idle_keys}; }

}  // namespace ftune::recipe
