// The grpo section, and what it means for the rest of a recipe.

#include <algorithm>
#include <array>

#include "recipe/objectives/objectives.hpp"
#include "recipe/reward_list.hpp"
#include "recipe/tool_list.hpp"
#include "support/error.hpp"

namespace ftune::recipe {
namespace {

constexpr auto kEpisodeMetrics = std::to_array<Metric>({
    {"turns", "Replies in an episode", "turns {:.1f}"},
    {"tool_calls", "Tool calls in an episode"},
    {"tool_error_share", "", "errors {:.0f}%", 100},
});

// TRL's scale_rewards used to be true or false, and still takes them.
Type<ScaleRewards> scaling() {
  Type<ScaleRewards> type = choice<ScaleRewards>({"group", "batch", "none"});
  type.json_schema = R"({"enum": ["group", "batch", "none", true, false]})";
  type.read = [read = type.read](const Value& value, const Context& context) {
    const std::optional<bool> scales = boolean().read(value, context);
    if (!scales) return read(value, context);
    return std::optional(*scales ? ScaleRewards::group : ScaleRewards::none);
  };
  return type;
}

// Unlike names, these keep their commas and blanks.
Type<std::vector<std::string>> texts() {
  using Texts = std::vector<std::string>;
  const auto read = [](const Value& value, const Context& context) -> std::optional<Texts> {
    Texts found;
    if (value.is_null()) return found;
    for (const Value& item : value.is_list() ? value.children : std::vector{value}) {
      if (!text().read(item, context)) return std::nullopt;
      found.push_back(item.text);
    }
    return found;
  };
  return {"some text, or a list of texts", read, write_list, Shape::list, names().json_schema};
}

void settle_dataset(DatasetRecipe& data, std::string_view section, const PlaceOf& place) {
  if (data.format == DatasetFormat::text || data.format == DatasetFormat::tokens) {
    throw InputError(
        "{}: {}.format names rows that have no prompt, which GRPO needs; use format: prompt, and "
        "name the column, as in columns: {{prompt: text}}",
        place(section, "format"), section);
  }
  if (data.too_long != TooLong::error) data.too_long = TooLong::drop;
}

void check_sizes(const Recipe& recipe, const GrpoRecipe& grpo, const PlaceOf& place) {
  const std::int64_t batch = recipe.step_scheduler.global_batch_size;
  if (const std::int64_t group = grpo.num_generations; batch % group != 0) {
    throw InputError(
        "{}: step_scheduler.global_batch_size is {}, and counts completions; expected a multiple "
        "of grpo.num_generations, {}, such as {}",
        place("step_scheduler", "global_batch_size"), batch, group, (batch / group + 1) * group);
  }
  const std::int64_t longest = grpo.max_prompt_length + grpo.max_completion_length;
  if (longest > recipe.model.max_seq_length) {
    throw InputError(
        "{}: model.max_seq_length is {}, but grpo.max_prompt_length {} and max_completion_length "
        "{} make {}; raise it, or lower them",
        place("model", "max_seq_length"), recipe.model.max_seq_length, grpo.max_prompt_length,
        grpo.max_completion_length, longest);
  }
}

void check_clipping(const GrpoRecipe& grpo, const PlaceOf& place) {
  if (grpo.loss_type != LossType::cispo || grpo.epsilon_high >= 1) return;
  throw InputError(
      "{}: grpo.epsilon_high is {}, which in cispo is the most that a ratio may be, so it would "
      "clip "
      "a ratio of 1; expected a number from 1 up, or auto for 5",
      place("grpo", "epsilon_high"), grpo.epsilon_high);
}

void check_names(std::span<const RewardRecipe> listed, const std::string& place) {
  for (const RewardRecipe& each : listed) {
    if (std::ranges::count(kEpisodeMetrics, each.name, &Metric::field) == 0) continue;
    throw InputError("{}: {} is the name of a metric of episodes; choose another `name`", place,
                     each.name);
  }
}

void check_rewards(const GrpoRecipe& grpo, const std::string& place) {
  if (grpo.rewards.empty() && !grpo.environment) {
    throw InputError("{}: grpo.rewards is missing; expected {}", place, reward_list().expected);
  }
  for (const RewardRecipe& reward : grpo.rewards) {
    if (reward.target <= grpo.max_completion_length) continue;
    throw InputError(
        "{}: the reward {} has a target of {} tokens; expected at most "
        "grpo.max_completion_length, which is {}",
        place, reward.name, reward.target, grpo.max_completion_length);
  }
  if (!grpo.environment &&
      std::ranges::count(grpo.rewards, 0.0, &RewardRecipe::weight) == std::ssize(grpo.rewards)) {
    throw InputError("{}: every reward has a weight of 0, so nothing would be learnt; raise one",
                     place);
  }
}

Section section() {
  using Grpo = GrpoRecipe;
  constexpr auto grpo = [](auto& recipe) -> auto& { return recipe.grpo.value(); };
  constexpr auto usual_epsilon_high = [](Recipe& recipe) {
    Grpo& settings = recipe.grpo.value();
    settings.epsilon_high = settings.loss_type == LossType::cispo ? 5 : settings.epsilon;
  };
  return {
      .name = "grpo",
      .help = "For `ftune grpo`: learn from rewards, with TRL's names and formulas.",
      .keys =
          {
              key("num_generations", grpo, &Grpo::num_generations, whole(2),
                  "The completions of each prompt; it must divide global_batch_size."),
              key("max_prompt_length", grpo, &Grpo::max_prompt_length, whole(1),
                  "The most tokens in a prompt, with its template; longer ones are dropped."),
              key("max_completion_length", grpo, &Grpo::max_completion_length, whole(1),
                  "The most tokens in a completion, with all its turns and tools' results."),
              key("temperature", grpo, &Grpo::temperature, real(positive),
                  "Divides the logits, in sampling and in the loss."),
              key("top_p", grpo, &Grpo::top_p, real(some_or_all),
                  "Sample from the likeliest tokens that together have this probability."),
              key("top_k", grpo, &Grpo::top_k, count_or_off(),
                  "Sample from this many of the likeliest tokens."),
              key("min_p", grpo, &Grpo::min_p, real(up_to_one),
                  "Leave out tokens with less than this share of the likeliest one's probability."),
              key("stop", grpo, &Grpo::stop, texts(),
                  "Text that ends a completion, as the model's stop tokens do."),
              key("include_stop", grpo, &Grpo::include_stop, boolean(),
                  "Keep that text in what the rewards see."),
              key("loss_type", grpo, &Grpo::loss_type,
                  choice<LossType>({"dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo"}),
                  "Each token's loss, and how those are averaged."),
              key("epsilon", grpo, &Grpo::epsilon, real(non_negative),
                  "Probability ratios are clipped below at 1 - epsilon."),
              key("epsilon_high", grpo, &Grpo::epsilon_high, real(non_negative),
                  "They are clipped above at 1 + epsilon_high, or in cispo at epsilon_high; auto "
                  "is epsilon, or 5 in cispo.")
                  .automatic(usual_epsilon_high),
              key("sapo_temperature_pos", grpo, &Grpo::sapo_temperature_pos, real(positive),
                  "How sharp sapo's gate is for completions with an advantage above 0."),
              key("sapo_temperature_neg", grpo, &Grpo::sapo_temperature_neg, real(positive),
                  "The same for the others."),
              key("num_iterations", grpo, &Grpo::num_iterations, whole(1),
                  "The updates made from each batch of completions."),
              key("scale_rewards", grpo, &Grpo::scale_rewards, scaling(),
                  "Whose standard deviation of rewards divides the advantages."),
              key("importance_sampling_level", grpo, &Grpo::importance_sampling_level,
                  choice<ImportanceLevel>({"token", "sequence"}),
                  "A probability ratio for each token, or one for each completion, as in GSPO."),
              key("importance_sampling_correction", grpo, &Grpo::importance_sampling_correction,
                  nullable(boolean()),
                  "Weigh each token by the trainer's probability over the sampler's, at most 3; "
                  "null means only in FP8."),
              key("mask_truncated_completions", grpo, &Grpo::mask_truncated_completions, boolean(),
                  "Leave completions that were cut off out of the loss; their rewards still "
                  "count."),
              key("beta", grpo, &Grpo::beta, real(non_negative),
                  "The weight of the KL from the reference, which is the model as the run began."),
              key("max_kl", grpo, &Grpo::max_kl, nullable(real(positive)),
                  "Save and stop when the KL from the reference passes this."),
              key("rewards", grpo, &Grpo::rewards, reward_list(),
                  "What scores a completion; docs/rewards.md has the types and their keys. "
                  "Required, unless the environment has a reward of its own."),
              key("derived_columns", grpo, &Grpo::derived_columns, derived_column_list(),
                  "Columns for the rewards and the environment, each found in another by a "
                  "pattern."),
              key("tools", grpo, &Grpo::tools, tool_list(),
                  "What the model may call; docs/tools.md has their keys."),
              key("environment", grpo, &Grpo::environment, nullable(environment_program()),
                  "What makes an object for each episode, whose methods are tools too."),
              key("max_turns", grpo, &Grpo::max_turns, whole(1),
                  "The most replies in an episode. The calls of the last are not run."),
              key("max_result_length", grpo, &Grpo::max_result_length, whole(1),
                  "The most tokens of a tool's result; the rest is cut off."),
              key("overlap_tokens", grpo, &Grpo::overlap_tokens, whole(0),
                  "How many tokens other episodes sample while one waits for its tools."),
          },
      .switch_on = [](Recipe& recipe) { recipe.grpo.emplace(); },
      .is_on = [](const Recipe& recipe) { return recipe.grpo.has_value(); },
      .blank_means_on = true};
}

ObjectiveDeclaration declare(const Recipe& recipe) {
  const GrpoRecipe& grpo = recipe.grpo.value();
  const Metric kl{"kl", "KL from the reference", "KL {:.2g}"};
  ObjectiveDeclaration declared{
      .name = "grpo",
      .title = "GRPO",
      .learns_from = "rewards",
      .rows = RowKind::prompts,
      .row_noun = "prompt",
      .batch_noun = "completion",
      .steps_per_batch = grpo.num_iterations,
      .reference = grpo.beta > 0 || grpo.max_kl ? ReferenceUse::in_training : ReferenceUse::never,
      .rollouts =
          RolloutNeeds{grpo.num_generations, grpo.max_prompt_length, grpo.max_completion_length,
                       grpo.has_episodes() ? grpo.max_turns : 0, grpo.max_result_length},
      .rewards = grpo.rewards,
      .derived_columns = grpo.derived_columns,
      .tools = grpo.tools,
      .environment = grpo.environment,
      .why_no_dropout = "trains the very policy that it samples",
      .adapter_lr = 5e-6,
      .all_weights_lr = 1e-6,
      // On-policy, the loss is near zero however well the run goes.
      .headline = {"reward", "Mean reward of the step's completions", "reward {:.3f}"},
      .metrics = {{"completion_length", "Tokens in a completion", "length {:.0f}"},
                  {"flat_group_share", "", "flat {:.0f}%", 100},
                  kl},
      .idle_share = "flat_group_share",
      .validation = {"val_reward", "Validation reward", "val reward {:.3f}"},
      .higher_is_better = true,
      .limit = {kl, "grpo.max_kl", grpo.max_kl}};
  if (grpo.has_episodes()) std::ranges::copy(kEpisodeMetrics, std::back_inserter(declared.metrics));
  return declared;
}

void settle(Recipe& recipe, const PlaceOf& place) {
  settle_dataset(recipe.dataset, "dataset", place);
  if (auto& validation = recipe.validation_dataset)
    settle_dataset(validation->dataset, "validation_dataset", place);
  check_sizes(recipe, *recipe.grpo, place);
  check_clipping(*recipe.grpo, place);
  check_rewards(*recipe.grpo, place("grpo", "rewards"));
  if (recipe.grpo->has_episodes()) {
    check_names(recipe.grpo->rewards, place("grpo", "rewards"));
    check_names(recipe.evaluation.metrics, place("evaluation", "metrics"));
  }
}

std::vector<IdleKey> idle_keys(const Recipe& recipe) {
  std::vector<IdleKey> idle;
  const auto check_targets = [&](std::string_view section, const DatasetRecipe& data,
                                 const DatasetRecipe& defaults) {
    constexpr std::string_view reason = "GRPO trains on the completions that it samples";
    if (data.train_on != defaults.train_on) idle.push_back({section, "train_on", reason});
    if (data.response_marker != defaults.response_marker) {
      idle.push_back({section, "response_marker", reason});
    }
  };
  check_targets("dataset", recipe.dataset, {});
  if (const auto& validation = recipe.validation_dataset) {
    check_targets("validation_dataset", validation->dataset, recipe.dataset);
  }

  const GrpoRecipe& grpo = *recipe.grpo;
  if (grpo.include_stop && grpo.stop.empty()) {
    idle.push_back({"grpo", "include_stop", "grpo.stop is empty"});
  }
  const GrpoRecipe usual;
  if (!grpo.has_episodes()) {
    constexpr std::string_view reason = "there are no tools";
    if (grpo.max_turns != usual.max_turns) idle.push_back({"grpo", "max_turns", reason});
    if (grpo.max_result_length != usual.max_result_length)
      idle.push_back({"grpo", "max_result_length", reason});
  }
  const bool is_sapo = grpo.loss_type == LossType::sapo;
  if (!is_sapo) {
    constexpr std::string_view reason = "grpo.loss_type is not sapo";
    if (grpo.sapo_temperature_pos != usual.sapo_temperature_pos)
      idle.push_back({"grpo", "sapo_temperature_pos", reason});
    if (grpo.sapo_temperature_neg != usual.sapo_temperature_neg)
      idle.push_back({"grpo", "sapo_temperature_neg", reason});
  }
  if (grpo.loss_type == LossType::cispo) {
    if (grpo.epsilon != usual.epsilon)
      idle.push_back({"grpo", "epsilon", "cispo clips no ratio from below"});
  } else if (is_sapo || grpo.num_iterations == 1) {
    const std::string_view reason =
        is_sapo ? "sapo clips no ratio" : "with one iteration no ratio is clipped";
    if (grpo.epsilon != usual.epsilon) idle.push_back({"grpo", "epsilon", reason});
    if (grpo.epsilon_high != grpo.epsilon) idle.push_back({"grpo", "epsilon_high", reason});
  }
  return idle;
}

}  // namespace

ObjectiveKeys grpo_keys() { return {section(), declare, settle, idle_keys}; }

}  // namespace ftune::recipe
