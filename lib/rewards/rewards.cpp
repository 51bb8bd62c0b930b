#include "rewards/rewards.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <utility>

#include "rewards/answers.hpp"
#include "rewards/command.hpp"
#include "rewards/derived_columns.hpp"
#include "rewards/scorer.hpp"
#include "support/hash.hpp"
#include "text/utf8.hpp"

namespace ftune {
namespace {

using rewards::Group;
using rewards::Scorer;
using rewards::Verdict;

bool never() { return false; }

std::vector<Group> group_by_row(std::span<const Attempt> attempts,
                                const rewards::DerivedColumns& derived) {
  std::vector<Group> groups;
  while (!attempts.empty()) {
    const std::string_view row = attempts.front().row;
    const auto end = std::ranges::find_if(attempts, [&](const Attempt& a) { return a.row != row; });
    Group group{.row = derived.added_to(Json::parse(row)), .attempts = {attempts.begin(), end}};
    for (const Attempt& attempt : group.attempts) group.texts.push_back(utf8::repair(attempt.text));
    groups.push_back(std::move(group));
    attempts = {end, attempts.end()};
  }
  return groups;
}

Attempt made_up_attempt(std::string_view row, bool is_episode) {
  Attempt attempt{.row = row, .text = "This is a trial reply: 1", .ids = {0, 1, 2, 3}};
  if (is_episode)
    attempt.messages = Json::array({{{"role", "assistant"}, {"content", attempt.text}}}).dump();
  return attempt;
}

}  // namespace

struct Rewards::State {
  ObjectiveDeclaration objective;
  std::int64_t max_steps;
  rewards::DerivedColumns derived{objective.derived_columns};
  std::vector<std::unique_ptr<Scorer>> scorers;
  std::map<std::string, std::string> file_hashes;
  std::map<std::string, double> metrics;
  std::map<std::string, std::vector<std::string>> extras;

  // Notes what the verdicts hold besides scores, and returns those.
  std::vector<std::optional<double>> gather(const std::string& name,
                                            const std::vector<Verdict>& verdicts,
                                            std::size_t attempts) {
    std::vector<std::optional<double>> scores;
    std::map<std::string, std::vector<double>> measured;
    for (const Verdict& verdict : verdicts) {
      for (const auto& [metric, value] : verdict.metrics) measured[metric].push_back(value);
      for (const auto& [column, values] : verdict.extras) {
        std::vector<std::string>& all = extras.try_emplace(column, attempts, "null").first->second;
        std::ranges::copy(values, all.begin() + std::ssize(scores));
      }
      scores.insert(scores.end(), verdict.scores.begin(), verdict.scores.end());
    }
    for (const auto& [metric, values] : measured) {
      metrics[fmt::format("{}/{}", name, metric)] =
          std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
    }
    return scores;
  }
};

Rewards::Rewards(const ObjectiveDeclaration& objective, std::int64_t max_steps)
    : state_(std::make_unique<State>(State{.objective = objective, .max_steps = max_steps})) {
  for (const RewardRecipe& reward : objective.rewards) {
    const rewards::Command command(reward);
    const bool is_program = !command.words().empty();
    try {
      state_->scorers.push_back(
          is_program
              ? rewards::make_program(reward)
              : rewards::make_built_in(reward, objective.rollouts.value().max_completion_length));
      for (const auto& [word, file] : command.files()) {
        if (file.is_absolute()) state_->file_hashes[word] = hash_file(file);
      }
    } catch (const InputError& error) {
      throw InputError("reward {}: {}", reward.name, command.conceal(error.what()));
    }
  }
}

Rewards::Rewards(Rewards&& other) noexcept = default;
Rewards& Rewards::operator=(Rewards&& other) noexcept = default;
Rewards::~Rewards() = default;

std::vector<std::string> Rewards::names() const {
  std::vector<std::string> names(state_->scorers.size());
  std::ranges::transform(state_->objective.rewards, names.begin(), &RewardRecipe::name);
  return names;
}

std::vector<double> Rewards::weights() const {
  std::vector<double> weights(state_->scorers.size());
  std::ranges::transform(state_->objective.rewards, weights.begin(), &RewardRecipe::weight);
  return weights;
}

void Rewards::try_on(const Rows& rows) {
  if (rows.count == 0) return;
  const ObjectiveDeclaration& objective = state_->objective;
  state_->derived.check(rows);
  std::string latest;
  Rows whole = rows;
  if (!objective.derived_columns.empty()) {
    whole.at = [&](std::int64_t index) -> std::string_view {
      return latest = state_->derived.added_to(Json::parse(rows.at(index))).dump();
    };
  }
  const std::vector attempts(objective.rollouts.value().group_size,
                             made_up_attempt(rows.at(0), !objective.tools.empty()));
  for (std::size_t i = 0; i < state_->scorers.size(); ++i) {
    const RewardRecipe& reward = objective.rewards[i];
    try {
      rewards::check_answers(reward, whole);
    } catch (const Error& error) {
      throw InputError("reward {}: {}", reward.name, error.what());
    }
    // A made-up attempt has no environment to read, so that is tried in episodes.
    if (objective.environment) continue;
    try {
      state_->scorers[i]->score(group_by_row(attempts, state_->derived),
                                {.step = 0, .max_steps = state_->max_steps}, never);
    } catch (const Error& error) {
      throw InputError("reward {} failed on a trial reply: {}", reward.name, error.what());
    }
  }
}

Rewards::Scores Rewards::score(std::span<const Attempt> attempts, std::int64_t step) {
  return score(attempts, step, never).value();
}

std::optional<Rewards::Scores> Rewards::score(std::span<const Attempt> attempts, std::int64_t step,
                                              const std::function<bool()>& abandon) {
  state_->metrics.clear();
  state_->extras.clear();
  const std::vector<Group> groups = group_by_row(attempts, state_->derived);
  std::atomic<bool> has_failed = false;
  const std::function<bool()> gives_up = [&] { return has_failed || abandon(); };
  const auto score_with = [&](std::size_t i) {
    try {
      return state_->scorers[i]->score(groups, {step, state_->max_steps}, gives_up);
    } catch (const Error& error) {
      has_failed = true;
      throw RewardError("reward {} failed: {}", state_->objective.rewards[i].name, error.what());
    }
  };
  using Verdicts = std::optional<std::vector<Verdict>>;
  std::vector<std::future<Verdicts>> running(state_->scorers.size());
  for (std::size_t i = 0; i < running.size(); ++i)
    running[i] = std::async(std::launch::async, score_with, i);
  std::vector<Verdicts> all(running.size());
  std::ranges::transform(running, all.begin(), [](auto& verdicts) { return verdicts.get(); });

  Scores scores;
  for (const Verdicts& verdicts : all) {
    if (!verdicts) return std::nullopt;
    const std::string& name = state_->objective.rewards[scores.size()].name;
    scores.push_back(state_->gather(name, *verdicts, attempts.size()));
  }
  return scores;
}

const std::map<std::string, double>& Rewards::metrics() const { return state_->metrics; }

const std::map<std::string, std::vector<std::string>>& Rewards::extras() const {
  return state_->extras;
}

const std::map<std::string, std::string>& Rewards::file_hashes() const {
  return state_->file_hashes;
}

}  // namespace ftune
