#include "objectives/grpo/rollout_collector.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "objectives/grpo/advantages.hpp"
#include "planner/planner.hpp"
#include "rewards/rewards.hpp"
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

struct RolloutCollector::Rewarded {
  Rewards::Scores scores;
  Totals totals;
};

RolloutCollector::RolloutCollector(const Setup& setup, const Engine& engine)
    : setup_(&setup),
      engine_(&engine),
      tokenizer_(Tokenizer::load(setup.source.text_folder)),
      sampling_(sampling_of(setup, tokenizer_)),
      rollout_(engine.model(), setup.meta_model, rollout_shape(setup), engine.memory(),
               &tokenizer_) {}

std::vector<Completion> RolloutCollector::sample(const Order& order, const Step& step) {
  const World& world = engine_->world();
  const std::int64_t total = std::ssize(order.indices) * order.count;
  const std::int64_t end = total * (world.rank() + 1) / world.size();
  std::vector<Request> requests;
  for (std::int64_t next = total * world.rank() / world.size(); next < end;
       next += requests.back().count) {
    const std::int64_t index = order.indices[next / order.count];
    const std::int64_t member = next % order.count;
    requests.push_back({order.prompts[index].ids, std::min(order.count - member, end - next),
                        order.key.with(index), member});
  }
  std::string own;
  engine_->together([&] {
    const auto completions = rollout_.generate(requests, sampling_, step.abandon);
    if (!completions) throw Abandoned();
    nlohmann::json::to_cbor(*completions, own);
  });

  std::vector<Completion> all;
  for (const std::string& bytes : world.all_gather(own)) {
    for (const auto& group : nlohmann::json::from_cbor(bytes))
      all.insert(all.end(), group.begin(), group.end());
  }
  return all;
}

RolloutCollector::Rewarded RolloutCollector::reward(const Order& order,
                                                    std::span<const Completion> sampled,
                                                    const Step& step) const {
  std::vector<Attempt> attempts;
  for (const Completion& completion : sampled) {
    const std::int64_t index = order.indices[attempts.size() / order.count];
    attempts.push_back({order.prompts.row(index), completion.text, completion.ids});
  }
  std::optional<Rewards::Scores> scores =
      setup_->rewards->score(attempts, order.updates, step.abandon);
  if (!scores) throw Abandoned();
  Totals totals = weighted(*scores, setup_->rewards->weights());
  return {std::move(*scores), std::move(totals)};
}

RolloutCollector::Found RolloutCollector::collect(const Step& step) {
  const std::vector<std::int64_t> indices = setup_->schedule.examples_of(step.number);
  const Order order{.prompts = setup_->data.train,
                    .indices = indices,
                    .count = setup_->recipe.grpo.value().num_generations,
                    .key = RandomKey(setup_->recipe.seed).with("rollouts").with(step.number),
                    .updates = step.number - 1};
  std::vector<Completion> sampled = sample(order, step);
  Found found;
  const std::string round = engine_->world().from_leader([&] {
    found = judge(order, std::move(sampled), step);
    return round_bytes(found.round);
  });
  if (!engine_->world().leads()) found.round = parse_round(round);
  return found;
}

RolloutCollector::Found RolloutCollector::judge(const Order& order, std::vector<Completion> sampled,
                                                const Step& step) const {
  const GrpoRecipe& recipe = setup_->recipe.grpo.value();
  const auto [scores, totals] = reward(order, sampled, step);
  const std::vector<double> gains =
      advantages(totals, recipe.num_generations, recipe.scale_rewards);
  const Rewards& rewards = *setup_->rewards;
  const std::vector<std::string> names = rewards.names();

  Found found;
  std::size_t number = 0;
  for (const std::int64_t index : order.indices) {
    const Example example = order.prompts[index];
    Group& group = found.round.groups.emplace_back(example.source, example.ids);
    const Json prompt = Json::parse(order.prompts.row(index)).at("prompt");
    for (Completion& completion : std::span(sampled).subspan(number, order.count)) {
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

double RolloutCollector::validate(const Step& step) {
  constexpr std::int64_t kHeldAtOnce = 256;
  const Dataset& prompts = setup_->data.validation.value();
  const RandomKey key = RandomKey(setup_->recipe.seed).with("validation");
  Totals all;
  for (std::int64_t first = 0; first < prompts.size(); first += kHeldAtOnce) {
    std::vector<std::int64_t> indices(std::min(kHeldAtOnce, prompts.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    const Order order{prompts, indices, 1, key, step.number};
    const std::vector<Completion> sampled = sample(order, step);
    engine_->world().on_leader([&] {
      const Totals totals = reward(order, sampled, step).totals;
      all.insert(all.end(), totals.begin(), totals.end());
    });
  }
  return mean_of(all);
}

}  // namespace ftune
