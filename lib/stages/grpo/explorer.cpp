#include "stages/grpo/explorer.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "rewards/rewards.hpp"
#include "stages/grpo/advantages.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

using Totals = std::vector<std::optional<double>>;

Sampling sampling_of(const Setup& setup, const Tokenizer& tokenizer) {
  const GrpoRecipe& recipe = setup.recipe.grpo.value();
  Sampling sampling{.max_new_tokens = recipe.max_completion_length,
                    .temperature = recipe.temperature,
                    .top_k = recipe.top_k,
                    .top_p = recipe.top_p,
                    .min_p = recipe.min_p,
                    .stop_ids = setup.source.stop_ids,
                    .stop_strings = recipe.stop,
                    .include_stop = recipe.include_stop};
  if (const auto eos = tokenizer.eos()) sampling.stop_ids.push_back(*eos);
  return sampling;
}

// Rewards that don't apply are skipped, and the others' weights stay as they are.
Totals weighted(const Rewards::Scores& scores, const std::vector<double>& weights) {
  Totals totals(scores.front().size());
  for (std::size_t reward = 0; reward < scores.size(); ++reward) {
    for (std::size_t i = 0; i < totals.size(); ++i) {
      if (const auto score = scores[reward][i])
        totals[i] = totals[i].value_or(0) + weights[reward] * *score;
    }
  }
  return totals;
}

Json or_null(const std::optional<double>& number) { return number ? Json(*number) : Json(); }

// All that follows from lengths and advantages.
PolicyMetrics describe(const std::vector<Group>& groups) {
  PolicyMetrics metrics;
  double samples = 0;
  for (const Group& group : groups) {
    const auto flat = [](const Sample& sample) { return sample.advantage == 0; };
    if (std::ranges::all_of(group.samples, flat)) ++metrics.flat_group_share;
    for (const Sample& sample : group.samples) {
      ++samples;
      metrics.completion_length += static_cast<double>(sample.ids.size());
      if (!sample.finished) ++metrics.truncated_share;
    }
  }
  metrics.completion_length /= samples;
  metrics.truncated_share /= samples;
  metrics.flat_group_share /= static_cast<double>(groups.size());
  return metrics;
}

}  // namespace

struct Explorer::Rewarded {
  Completions completions;
  Rewards::Scores scores;
  Totals totals;  // Over all prompts, as `scores` are.
};

RolloutShape rollout_shape(const Setup& setup) {
  // More at once are no faster.
  constexpr std::int64_t kMostSequences = 256;
  const GrpoRecipe& recipe = setup.recipe.grpo.value();
  return {.most_sequences = std::min(setup.recipe.step_scheduler.global_batch_size, kMostSequences),
          .longest_prompt = setup.longest_example(),
          .longest_completion = recipe.max_completion_length,
          .group = recipe.num_generations};
}

Explorer::Explorer(const Setup& setup, const Engine& engine)
    : setup_(&setup),
      tokenizer_(Tokenizer::load(setup.source.text_folder)),
      sampling_(sampling_of(setup, tokenizer_)),
      rollout_(engine.model(), setup.outline, rollout_shape(setup), engine.memory(), &tokenizer_) {}

Explorer::Rewarded Explorer::attempt(const Errand& errand, const Step& step) {
  std::vector<Request> requests;
  for (const std::int64_t index : errand.indices)
    requests.push_back({errand.prompts[index].ids, errand.count, errand.key.with(index)});
  std::optional<Completions> completions = rollout_.generate(requests, sampling_, step.abandon);
  if (!completions) throw Abandoned();

  std::vector<Attempt> attempts;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    for (const Completion& completion : (*completions)[i])
      attempts.push_back({errand.rows[errand.indices[i]], completion.text, completion.ids});
  }
  std::optional<Rewards::Scores> scores =
      setup_->rewards->score(attempts, errand.updates, step.abandon);
  if (!scores) throw Abandoned();
  Totals totals = weighted(*scores, setup_->rewards->weights());
  return {std::move(*completions), std::move(*scores), std::move(totals)};
}

Explorer::Found Explorer::explore(const Step& step) {
  const GrpoRecipe& recipe = setup_->recipe.grpo.value();
  const Datasets& data = setup_->data;
  const std::vector<std::int64_t> indices = setup_->schedule.examples_of(step.number);
  const RandomKey key = RandomKey(setup_->recipe.seed).with("rollouts").with(step.number);
  auto [completions, scores, totals] = attempt(
      {data.train, data.train_rows, indices, recipe.num_generations, key, step.number - 1}, step);
  const std::vector<double> gains =
      advantages(totals, recipe.num_generations, recipe.scale_rewards);
  const Rewards& rewards = *setup_->rewards;
  const std::vector<std::string> names = rewards.names();

  Found found;
  std::size_t number = 0;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Example example = data.train[indices[i]];
    Group& group = found.round.groups.emplace_back(example.source, example.ids);
    const Json prompt = Json::parse(data.train_rows[indices[i]]).at("prompt");
    for (Completion& completion : completions[i]) {
      Json line{{"step", step.number},
                {"source", group.source},
                {"prompt", prompt},
                {"completion", completion.text},
                {"tokens", completion.ids.size()},
                {"finished", completion.finished},
                {"reward", or_null(totals[number])},
                {"advantage", gains[number]}};
      for (std::size_t reward = 0; reward < names.size(); ++reward)
        line["rewards"][names[reward]] = or_null(scores[reward][number]);
      for (const auto& [column, values] : rewards.extras())
        line["extras"][column] = Json::parse(values.at(number));
      found.lines += line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
      group.samples.push_back({std::move(completion.ids), completion.finished, gains[number++],
                               std::move(completion.log_probabilities)});
    }
  }

  PolicyMetrics& metrics = found.round.metrics = describe(found.round.groups);
  metrics.reward = mean_of(totals);
  metrics.by_name = rewards.metrics();
  for (std::size_t reward = 0; reward < names.size(); ++reward)
    metrics.by_name[names[reward]] = mean_of(scores[reward]);
  return found;
}

double Explorer::validate(const Step& step) {
  constexpr std::int64_t kHeldAtOnce = 256;
  const Dataset& prompts = setup_->data.validation.value();
  const RandomKey key = RandomKey(setup_->recipe.seed).with("validation");
  Totals all;
  for (std::int64_t first = 0; first < prompts.size(); first += kHeldAtOnce) {
    std::vector<std::int64_t> indices(std::min(kHeldAtOnce, prompts.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    const Totals totals =
        attempt({prompts, setup_->data.validation_rows, indices, 1, key, step.number}, step).totals;
    all.insert(all.end(), totals.begin(), totals.end());
  }
  return mean_of(all);
}

}  // namespace ftune
