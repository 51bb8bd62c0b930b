#include "stages/grpo/explorer.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "rewards/rewards.hpp"
#include "stages/grpo/advantages.hpp"
#include "support/json.hpp"

namespace ftune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Completion, ids, log_probabilities, finished, text)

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
                    .include_stop = recipe.include_stop,
                    .survives_faults = true};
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
  Rewards::Scores scores;
  Totals totals;
};

RolloutShape rollout_shape(const Setup& setup) {
  // More at once are no faster.
  constexpr std::int64_t kMostSequences = 256;
  const GrpoRecipe& recipe = setup.recipe.grpo.value();
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  const std::int64_t own = round_up(setup.recipe.step_scheduler.global_batch_size, ranks) / ranks;
  return {.most_sequences = std::min(own, kMostSequences),
          .longest_prompt = setup.longest_example(),
          .longest_completion = recipe.max_completion_length,
          .group = recipe.num_generations};
}

Explorer::Explorer(const Setup& setup, const Engine& engine)
    : setup_(&setup),
      engine_(&engine),
      tokenizer_(Tokenizer::load(setup.source.text_folder)),
      sampling_(sampling_of(setup, tokenizer_)),
      rollout_(engine.model(), setup.outline, rollout_shape(setup), engine.memory(), &tokenizer_) {}

std::vector<Completion> Explorer::draw(const Errand& errand, const Step& step) {
  const Team& team = engine_->team();
  const std::int64_t total = std::ssize(errand.indices) * errand.count;
  const std::int64_t end = total * (team.rank() + 1) / team.size();
  std::vector<Request> requests;
  for (std::int64_t next = total * team.rank() / team.size(); next < end;
       next += requests.back().count) {
    const std::int64_t index = errand.indices[next / errand.count];
    const std::int64_t member = next % errand.count;
    requests.push_back({errand.prompts[index].ids, std::min(errand.count - member, end - next),
                        errand.key.with(index), member});
  }
  std::string own;
  engine_->together([&] {
    const auto completions = rollout_.generate(requests, sampling_, step.abandon);
    if (!completions) throw Abandoned();
    nlohmann::json::to_cbor(*completions, own);
  });

  std::vector<Completion> all;
  for (const std::string& bytes : team.gather(own)) {
    for (const auto& group : nlohmann::json::from_cbor(bytes))
      all.insert(all.end(), group.begin(), group.end());
  }
  return all;
}

Explorer::Rewarded Explorer::reward(const Errand& errand, std::span<const Completion> drawn,
                                    const Step& step) const {
  std::vector<Attempt> attempts;
  for (const Completion& completion : drawn) {
    const std::int64_t index = errand.indices[attempts.size() / errand.count];
    attempts.push_back({errand.prompts.row(index), completion.text, completion.ids});
  }
  std::optional<Rewards::Scores> scores =
      setup_->rewards->score(attempts, errand.updates, step.abandon);
  if (!scores) throw Abandoned();
  Totals totals = weighted(*scores, setup_->rewards->weights());
  return {std::move(*scores), std::move(totals)};
}

Explorer::Found Explorer::explore(const Step& step) {
  const std::vector<std::int64_t> indices = setup_->schedule.examples_of(step.number);
  const Errand errand{.prompts = setup_->data.train,
                      .indices = indices,
                      .count = setup_->recipe.grpo.value().num_generations,
                      .key = RandomKey(setup_->recipe.seed).with("rollouts").with(step.number),
                      .updates = step.number - 1};
  std::vector<Completion> drawn = draw(errand, step);
  Found found;
  const std::string round = engine_->team().from_leader([&] {
    found = judge(errand, std::move(drawn), step);
    return round_bytes(found.round);
  });
  if (!engine_->team().leads()) found.round = parse_round(round);
  return found;
}

Explorer::Found Explorer::judge(const Errand& errand, std::vector<Completion> drawn,
                                const Step& step) const {
  const GrpoRecipe& recipe = setup_->recipe.grpo.value();
  const auto [scores, totals] = reward(errand, drawn, step);
  const std::vector<double> gains =
      advantages(totals, recipe.num_generations, recipe.scale_rewards);
  const Rewards& rewards = *setup_->rewards;
  const std::vector<std::string> names = rewards.names();

  Found found;
  std::size_t number = 0;
  for (const std::int64_t index : errand.indices) {
    const Example example = errand.prompts[index];
    Group& group = found.round.groups.emplace_back(example.source, example.ids);
    const Json prompt = Json::parse(errand.prompts.row(index)).at("prompt");
    for (Completion& completion : std::span(drawn).subspan(number, errand.count)) {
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
    const Errand errand{prompts, indices, 1, key, step.number};
    const std::vector<Completion> drawn = draw(errand, step);
    engine_->team().on_leader([&] {
      const Totals totals = reward(errand, drawn, step).totals;
      all.insert(all.end(), totals.begin(), totals.end());
    });
  }
  return mean_of(all);
}

}  // namespace ftune
