#include "setup/setup.hpp"

#include <algorithm>
#include <utility>

#include "data/replies.hpp"
#include "recipe/reward_list.hpp"
#include "rewards/trust.hpp"
#include "setup/teacher.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "tensor/device.hpp"
#include "tools/episodes.hpp"

namespace ftune {
namespace {

ModelSource with_dropout_for(const ObjectiveDeclaration& objective, ModelSource source) {
  if (!objective.why_no_dropout.empty() && source.lora &&
      std::exchange(source.lora->dropout, 0) > 0)
    log::info("The adapter's dropout is off in {}, which {}", objective.title,
              objective.why_no_dropout);
  return source;
}

ModelSource with_state_for(const Recipe& recipe, ModelSource source) {
  const bool in_bf16 = recipe.optimizer.state_precision == StatePrecision::automatic;
  source.compact = {.moments = in_bf16, .gradients = in_bf16 && recipe.distributed.ranks == 1};
  return source;
}

bool names_tower(const ModelSource& source) {
  if (source.adapter || !source.description.tower) return false;
  const auto names_it = [&](const std::string& name) {
    return ftune::names_tower(name, source.description.tower->roots);
  };
  if (!source.lora) return std::ranges::any_of(source.unfreeze, names_it);
  return std::ranges::any_of(source.lora->targets, names_it) ||
         std::ranges::any_of(source.lora->also_train, names_it);
}

// The lora section is checked before any row is read, so a tower that it names must be there.
ModelSource with_tower_for(const Recipe& recipe, ModelSource source) {
  if (!names_tower(source)) return source;
  if (const auto processor =
          read_picture_processor(source.base_folder, recipe.model.processor_args))
    source.see_pictures(*processor, 0);
  return source;
}

// For a run whose training rows have no picture. An adapter that has other parts too goes on with
// those.
void refuse_idle_tower(const Setup& setup) {
  if (names_tower(setup.source)) {
    throw InputError(
        "{} names the vision tower or its projector, but no training row has a picture to train it "
        "on. Leave it out",
        setup.source.lora ? "the lora section" : "model.unfreeze");
  }
  const Model& model = setup.meta_model;
  const auto learns_from_text = [&](const Parameter& parameter) {
    return parameter.tuned && !model.tuning.is_in_tower(parameter.name);
  };
  if (model.tower && std::ranges::none_of(model.parameters, learns_from_text)) {
    throw InputError(
        "the adapter tunes only the vision tower, but no training row has a picture. Merge it with "
        "`ftune export --merge`, and train a new adapter on the result");
  }
}

Rewards::Rows rows_of(const Dataset& prompts) {
  return {.count = prompts.size(),
          .at = [&](std::int64_t index) { return prompts.row(index); },
          .source = [&](std::int64_t index) { return prompts[index].source; }};
}

std::unique_ptr<Rewards> try_rewards(const Setup& setup, Purpose purpose) {
  auto rewards = std::make_unique<Rewards>(setup.objective, setup.schedule.total_steps());
  if (purpose == Purpose::training) rewards->try_on(rows_of(setup.data.train));
  if (setup.data.validation) rewards->try_on(rows_of(*setup.data.validation));
  return rewards;
}

void check_own_rewards(const std::vector<std::string>& own, const ObjectiveDeclaration& objective) {
  if (own.empty() && objective.rewards.empty())
    throw InputError("nothing gives a reward. Add {}.rewards, or give the environment a get_reward",
                     objective.name);
  for (const std::string& name : own) {
    if (recipe::names_of_metrics().contains(name) ||
        std::ranges::count(objective.metrics, name, &Metric::field) > 0 ||
        std::ranges::count(objective.rewards, name, &RewardRecipe::name) > 0) {
      throw InputError(
          "the environment's own reward is named {}, as a metric or another reward is; rename one",
          name);
    }
  }
}

std::shared_ptr<Agent> start_agent(const Setup& setup, Purpose purpose) {
  const Recipe& recipe = setup.recipe;
  auto agent = std::make_shared<Agent>(
      recipe, ModelText{.folder = setup.source.text_folder, .now = setup.started});
  std::ranges::for_each(setup.objective.tools, record_as_trusted);
  if (const auto& environment = setup.objective.environment) record_as_trusted(*environment);
  agent->measure(setup.data.train, /*for_validation=*/false);
  if (setup.data.validation) agent->measure(*setup.data.validation, /*for_validation=*/true);
  const std::int64_t longest = agent->longest_prompt() + agent->recipe().max_completion_length;
  if (longest > recipe.model.max_seq_length) {
    throw InputError(
        "model.max_seq_length is {}, but a prompt of up to {} tokens, with its tools' schemas, and "
        "{}.max_completion_length make {}; raise it, or lower them",
        recipe.model.max_seq_length, agent->longest_prompt(), setup.objective.name, longest);
  }
  check_own_rewards(agent->toolbox().rewards(), setup.objective);
  const bool trains = purpose == Purpose::training || !setup.data.validation;
  if (agent->toolbox().has_environment())
    try_environment(*agent, setup.rewards.get(),
                    (trains ? setup.data.train : *setup.data.validation).row(0));
  return agent;
}

void check_reply_length(const Setup& setup) {
  const std::int64_t tokens = setup.max_new_tokens();
  setup.source.description.check_length(setup.data.questions.value().longest() + tokens,
                                        "Lower evaluation.max_new_tokens");
  const std::optional<RolloutNeeds>& rollouts = setup.objective.rollouts;
  if (!rollouts || tokens <= rollouts->max_completion_length) return;
  throw InputError("evaluation.max_new_tokens is {}; expected at most {}.max_completion_length, {}",
                   tokens, setup.objective.name, rollouts->max_completion_length);
}

// Each on its own, since they don't all see the same part of a reply.
std::vector<std::unique_ptr<Rewards>> try_metrics(const Setup& setup) {
  const Dataset& questions = setup.data.questions.value();
  std::vector<std::unique_ptr<Rewards>> metrics;
  for (const RewardRecipe& metric : setup.recipe.evaluation.metrics) {
    const ObjectiveDeclaration alone{
        .rollouts = RolloutNeeds{.max_completion_length = setup.max_new_tokens()},
        .rewards = {metric},
        .derived_columns = setup.objective.derived_columns,
        .tools = setup.objective.tools,
        .environment = setup.objective.environment};
    try {
      metrics.push_back(std::make_unique<Rewards>(alone, setup.schedule.total_steps()));
      metrics.back()->try_on(rows_of(questions));
    } catch (const InputError& error) {
      throw InputError("evaluation.metrics: {}", error.what());
    }
  }
  return metrics;
}

}  // namespace

Setup::Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose,
             std::time_t date, const World& world, const DataPosition& from, SplitBy split_by)
    : Setup(std::move(given), type, std::move(model), purpose, date, world, from, split_by,
            /*fetches=*/true) {}

Setup::Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose,
             std::time_t date)
    : Setup(std::move(given), type, std::move(model), purpose, date, World(), {}, SplitBy::content,
            /*fetches=*/false) {}

Setup::Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose,
             std::time_t date, const World& world, const DataPosition& from, SplitBy split_by,
             bool fetches)
    : recipe(std::move(given)),
      objective(objective_of(recipe)),
      source(with_state_for(recipe,
                            with_dropout_for(objective, with_tower_for(recipe, std::move(model))))),
      teacher(find_teacher(objective, source)),
      meta_model(make_meta_model(source, type, purpose, {.expert_ranks = expert_ranks(recipe)})),
      started(date),
      data(load_inheriting(recipe,
                           {source.text_folder, vocabulary(), source.stop_ids, started, split_by,
                            source.base_folder},
                           source.inheritance)),
      schedule(recipe, data.train, from) {
  objective = objective_of(recipe);  // The rows may have settled a key.
  for (const Precision precision : {Precision::bf16, Precision::fp16, Precision::fp32}) {
    if (scalar_type(precision) == type) recipe.model.precision = precision;
  }
  if (source.mxfp4 && !source.lora && purpose == Purpose::training &&
      recipe.model.quantization == Quantization::nf4)
    throw InputError(
        "4-bit weights can't be trained. Add a lora section to the recipe, or leave out "
        "model.quantization");
  if (data.pictures) {
    if (teacher || !objective.tools.empty() || objective.environment)
      throw InputError("dataset: ftune takes no pictures with a teacher, tools or an environment");
    source.see_pictures(
        *data.pictures,
        std::max({data.train.largest_view(), data.validation ? data.validation->largest_view() : 0,
                  data.questions ? data.questions->largest_view() : 0}));
    meta_model = make_meta_model(source, type, purpose, {.expert_ranks = expert_ranks(recipe)});
  }
  if (purpose == Purpose::training && data.train.picture_count() == 0) refuse_idle_tower(*this);
  source.description.check_length(longest_example(), "Lower model.max_seq_length");
  if (teacher) teacher->description.check_length(longest_example(), "Lower model.max_seq_length");
  if (objective.rollouts &&
      data.train.target_count() + data.train.size() == data.train.token_count() &&
      data.train.target_count() > 0) {
    throw InputError(
        "dataset: every token of these rows is a target, so they have no prompts to sample from. "
        "Use rows of prompts and replies, or have {} take no samples",
        objective.title);
  }
  recipe.step_scheduler.gradient_accumulation_steps.reset();
  if (source.inheritance.settings && recipe.model.quantization == Quantization::automatic &&
      !source.stored_in_four_bits)
    recipe.model.quantization = source.inheritance.settings->quantization;
  if ((!objective.rewards.empty() || objective.environment) && world.leads())
    rewards = try_rewards(*this, purpose);
  if (!objective.tools.empty() || objective.environment) agent = start_agent(*this, purpose);
  if (data.questions) check_reply_length(*this);
  if (data.questions && world.leads()) metrics = try_metrics(*this);

  // Last, as it may take a download. The plan must have room for a head of its own.
  if (teacher) teacher->settle_tie(fetches);
  source.settle_tie(fetches);
  if (source.description.tied != meta_model.description.tied)
    meta_model = make_meta_model(source, type, purpose, {.expert_ranks = expert_ranks(recipe)});
}

bool Setup::holds_reference() const {
  return objective.reference == ReferenceUse::always ||
         (objective.reference == ReferenceUse::in_training && meta_model.tuning.training);
}

std::int64_t Setup::max_new_tokens() const {
  constexpr std::int64_t kFewest = 16;
  if (recipe.evaluation.max_new_tokens) return *recipe.evaluation.max_new_tokens;
  const std::int64_t most =
      objective.rollouts ? objective.rollouts->max_completion_length : recipe.model.max_seq_length;
  if (objective.rows == RowKind::prompts) return most;
  return std::min(most, std::max(kFewest, 2 * data.longest_reply));
}

std::int64_t Setup::vocabulary() const {
  const std::int64_t own = source.description.vocabulary;
  return teacher ? std::min(own, teacher->description.vocabulary) : own;
}

std::int64_t Setup::longest_row() const {
  const auto in_either_set = [&](std::int64_t (*longest)(const Dataset&)) {
    return std::max(longest(data.train), data.validation ? longest(*data.validation) : 0);
  };
  if (objective.rows == RowKind::pairs) return in_either_set(longest_pair);
  if (!objective.swaps_replies) return longest_example();
  return std::min(in_either_set(longest_swap), recipe.model.max_seq_length);
}

std::int64_t Setup::longest_example() const {
  if (agent) return agent->longest_prompt();
  return std::max(data.train.longest(), data.validation ? data.validation->longest() : 0);
}

}  // namespace ftune
