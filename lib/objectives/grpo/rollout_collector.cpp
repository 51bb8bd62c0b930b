#include "objectives/grpo/rollout_collector.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "data/pictures/thumbnails.hpp"
#include "objectives/grpo/advantages.hpp"
#include "planner/planner.hpp"
#include "rewards/rewards.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"
#include "support/strings.hpp"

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
PolicyMetrics describe(const std::vector<Group>& groups, std::span<const double> gains,
                       std::int64_t group_size) {
  PolicyMetrics metrics;
  for (const Group& group : groups) {
    for (const Sample& sample : group.samples) {
      metrics.completion_length += static_cast<double>(sample.targets());
      if (!sample.finished) ++metrics.truncated_share;
    }
  }
  const auto is_zero = [](double gain) { return gain == 0; };
  for (std::size_t first = 0; first < gains.size(); first += group_size) {
    if (std::ranges::all_of(gains.subspan(first, group_size), is_zero)) ++metrics.flat_group_share;
  }
  const auto samples = static_cast<double>(gains.size());
  metrics.completion_length /= samples;
  metrics.truncated_share /= samples;
  metrics.flat_group_share /= samples / static_cast<double>(group_size);
  return metrics;
}

struct EpisodeTally {
  void add(const Episode& episode) {
    ++episodes;
    turns += static_cast<double>(episode.turns);
    calls += static_cast<double>(episode.calls);
    errors += static_cast<double>(episode.errors);
  }

  std::map<std::string, double> metrics() const {
    if (episodes == 0) return {};
    return {{"turns", turns / episodes},
            {"tool_calls", calls / episodes},
            {"tool_error_share", errors / std::max(calls, 1.0)}};
  }

  double episodes = 0;
  double turns = 0;
  double calls = 0;
  double errors = 0;
};

}  // namespace

struct RolloutCollector::Rewarded {
  std::vector<std::string> names;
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

RolloutCollector::Order RolloutCollector::order_of(std::int64_t step,
                                                   std::span<const std::int64_t> indices) const {
  return {.prompts = setup_->data.train,
          .indices = indices,
          .count = setup_->recipe.grpo.value().num_generations,
          .key = RandomKey(setup_->recipe.seed).with("rollouts").with(step),
          .updates = step - 1};
}

RolloutCollector::Share RolloutCollector::own_share(const Order& order) const {
  const World& world = engine_->world();
  const std::int64_t total = std::ssize(order.indices) * order.count;
  const std::int64_t end = total * (world.rank() + 1) / world.size();
  std::vector<Request> requests;
  std::vector<std::int64_t> indices;
  for (std::int64_t next = total * world.rank() / world.size(); next < end;
       next += requests.back().count) {
    const std::int64_t index = order.indices[next / order.count];
    const std::int64_t member = next % order.count;
    Example prompt = order.prompts[index];
    requests.push_back({std::move(prompt.ids), std::min(order.count - member, end - next),
                        key_for_row(order.key, order.indices, next / order.count), member,
                        std::move(prompt.pictures)});
    indices.insert(indices.end(), requests.back().count, index);
  }
  return {std::move(requests), std::move(indices)};
}

void RolloutCollector::look_ahead(std::int64_t step) const {
  const std::vector<std::int64_t> indices = setup_->schedule.examples_of(step);
  rollout_.prefetch(own_share(order_of(step, indices)).requests, Needed::next_step);
}

std::vector<Played> RolloutCollector::sample(const Order& order, const Step& step) {
  const Share share = own_share(order);
  std::vector<Played> own;
  engine_->together([&] {
    own = setup_->agent ? play_episodes(order, share.requests, share.indices, step)
                        : play(rollout_, share.requests, sampling_, step.abandon);
  });
  return all_gather(engine_->world(), own);
}

std::vector<Played> RolloutCollector::play_episodes(const Order& order,
                                                    std::span<const Request> groups,
                                                    std::span<const std::int64_t> indices,
                                                    const Step& step) {
  const Stopwatch whole;
  const bool validates = &order.prompts != &setup_->data.train;
  Episodes episodes = begin_episodes(*setup_->agent, order.prompts, indices, groups,
                                     {validates, sampling_.max_new_tokens}, step.abandon);
  std::vector<Played> all = play(rollout_, episodes, groups, sampling_, step.abandon);

  const bool is_logged =
      step.number == 1 || step.number % setup_->recipe.step_scheduler.log_every_steps == 0;
  if (const double waited = episodes.seconds_waited(); !validates && is_logged && waited > 0.1) {
    log::info("step {}: the rollout took {}, and waited for tools {:.0f}% of that", step.number,
              human_duration(whole.seconds()), 100 * waited / whole.seconds());
  }
  return all;
}

RolloutCollector::Rewarded RolloutCollector::reward(const Order& order,
                                                    std::span<const Played> sampled,
                                                    const Step& step) const {
  std::vector<Attempt> attempts;
  for (const auto& [completion, episode] : sampled) {
    const std::string_view row = order.prompts.row(order.indices[attempts.size() / order.count]);
    attempts.push_back(episode ? episode->attempt(row, completion.ids)
                               : Attempt{row, completion.text, completion.ids});
  }
  Rewards& rewards = *setup_->rewards;
  std::optional<Rewards::Scores> scores = rewards.score(attempts, order.updates, step.abandon);
  if (!scores) throw Abandoned();
  Rewarded rewarded{rewards.names(), *std::move(scores)};
  std::vector<double> weights = rewards.weights();

  for (const std::string& name :
       setup_->agent ? setup_->agent->toolbox().rewards() : std::vector<std::string>()) {
    rewarded.names.push_back(name);
    weights.push_back(1);
    Totals& own = rewarded.scores.emplace_back();
    for (const Played& played : sampled) {
      const std::map<std::string, double>& given = played.episode.value().rewards;
      own.push_back(given.contains(name) ? std::optional(given.at(name)) : std::nullopt);
    }
  }
  rewarded.totals = weighted(rewarded.scores, weights);
  return rewarded;
}

RolloutCollector::Found RolloutCollector::collect(const Step& step) {
  const std::vector<std::int64_t> indices = setup_->schedule.examples_of(step.number);
  const Order order = order_of(step.number, indices);
  std::vector<Played> sampled = sample(order, step);
  Found found;
  const std::string round = engine_->world().from_leader([&] {
    found = judge(order, std::move(sampled), step);
    return round_bytes(found.round);
  });
  if (!engine_->world().leads()) found.round = parse_round(round);
  find_pictures(found.round, order.prompts);
  return found;
}

RolloutCollector::Found RolloutCollector::judge(const Order& order, std::vector<Played> sampled,
                                                const Step& step) const {
  const GrpoRecipe& recipe = setup_->recipe.grpo.value();
  const auto [names, scores, totals] = reward(order, sampled, step);
  const std::vector<double> gains =
      advantages(totals, recipe.num_generations, recipe.scale_rewards);
  const Rewards& rewards = *setup_->rewards;

  Found found;
  std::vector<Group>& groups = found.round.groups;
  EpisodeTally tally;
  bool has_thumbnails = false;  // One group's are enough for the report.
  std::size_t number = 0;
  for (const std::int64_t index : order.indices) {
    const Example example = order.prompts[index];
    const Json prompt = Json::parse(order.prompts.row(index)).at("prompt");
    for (auto& [completion, episode] : std::span(sampled).subspan(number, order.count)) {
      Json line{{"step", step.number},
                {"source", example.source},
                {"prompt", episode ? episode->prompt : prompt},
                {"completion", episode ? episode->last_content() : completion.text},
                {"tokens", completion.ids.size()},
                {"finished", completion.finished},
                {"reward", or_null(totals[number])},
                {"advantage", gains[number]}};
      for (std::size_t reward = 0; reward < names.size(); ++reward)
        line["rewards"][names[reward]] = or_null(scores[reward][number]);
      for (const auto& [column, values] : rewards.extras())
        line["extras"][column] = Json::parse(values.at(number));
      if (episode) {
        line.update(episode->summary());
        tally.add(*episode);
      }
      if (!example.pictures.empty() && !std::exchange(has_thumbnails, true))
        add_thumbnails(line, example.pictures);
      found.lines += line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';

      const std::vector<TokenId>& ids = episode ? episode->prompt_ids : example.ids;
      if (number % order.count == 0 || ids != groups.back().prompt)
        groups.push_back({.source = example.source,
                          .prompt = ids,
                          .pictures = example.pictures,
                          .example = index});
      groups.back().samples.push_back({.ids = std::move(completion.ids),
                                       .finished = completion.finished,
                                       .advantage = gains[number++],
                                       .sampled = std::move(completion.log_probabilities),
                                       .is_target = std::move(completion.is_sampled)});
    }
  }

  PolicyMetrics& metrics = found.round.metrics = describe(groups, gains, order.count);
  metrics.reward = mean_of(totals);
  metrics.by_name = rewards.metrics();
  metrics.by_name.merge(tally.metrics());
  for (std::size_t reward = 0; reward < names.size(); ++reward)
    metrics.by_name[names[reward]] = mean_of(scores[reward]);
  return found;
}

double RolloutCollector::validate(const Step& step) {
  constexpr std::int64_t kHeldAtOnce = 256;
  const Dataset& prompts = setup_->data.validation.value();
  const RandomKey key = RandomKey(setup_->recipe.seed).with("validation");
  Totals all;
  EpisodeTally tally;
  for (std::int64_t first = 0; first < prompts.size(); first += kHeldAtOnce) {
    std::vector<std::int64_t> indices(std::min(kHeldAtOnce, prompts.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    const Order order{prompts, indices, 1, key, step.number};
    const std::vector<Played> sampled = sample(order, step);
    for (const auto& [completion, episode] : sampled) {
      if (episode) tally.add(*episode);
    }
    engine_->world().on_leader([&] {
      const Totals totals = reward(order, sampled, step).totals;
      all.insert(all.end(), totals.begin(), totals.end());
    });
  }
  validation_metrics_.clear();
  for (const auto& [name, value] : tally.metrics())
    validation_metrics_.push_back({"val_" + name, value});
  return mean_of(all);
}

}  // namespace ftune
