// Completions to scores, by the rewards that a recipe lists.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/objectives/declaration.hpp"
#include "support/error.hpp"

namespace ftune {

// One completion of one prompt.
struct Attempt {
  std::string_view row;  // As Dataset::row gives it.
  std::string text;      // Decoded without special tokens. Need not be valid UTF-8.
  std::vector<std::int32_t> ids;
  // Of an episode with tools, as JSON: its messages after the prompt, and what its environment
  // said at the end.
  std::string messages;
  std::string environment;
};

// A reward raised, exited, hung or gave something other than a score for each attempt.
class RewardError : public Error {
 public:
  using Error::Error;
};

class Rewards {
 public:
  // [reward][attempt]. Each is finite, or empty where the reward doesn't apply. Not weighted.
  using Scores = std::vector<std::vector<std::optional<double>>>;

  // Throws InputError for a reward that can't be set up. Programs start at their first use, are
  // then recorded as trusted, and end with this object. `max_steps` is what Python rewards see in
  // trainer_state.
  explicit Rewards(const ObjectiveDeclaration& objective, std::int64_t max_steps = 0);
  Rewards(Rewards&& other) noexcept;
  Rewards& operator=(Rewards&& other) noexcept;
  ~Rewards();

  std::vector<std::string> names() const;
  std::vector<double> weights() const;

  struct Rows {
    std::int64_t count;
    std::function<std::string_view(std::int64_t)> at;  // As Dataset::row gives it.
    std::function<std::string(std::int64_t)> source;   // "train.jsonl:12"
  };
  // Throws InputError unless each row has what the built-in rewards need, and all rewards can score
  // a group of made-up completions of the first.
  void try_on(const Rows& rows);

  // `step` counts the updates made so far. The attempts of one prompt must be adjacent. Throws
  // RewardError, with the reward's name and what went wrong; the object stays usable.
  Scores score(std::span<const Attempt> attempts, std::int64_t step);
  // The same, but gives nothing if `abandon` says so while a program is at work.
  std::optional<Scores> score(std::span<const Attempt> attempts, std::int64_t step,
                              const std::function<bool()>& abandon);

  // What the last call of `score` measured besides, under "REWARD/NAME": the unparsed_share of
  // number_match and math_match, and the mean of what a Python function gave to log_metric.
  const std::map<std::string, double>& metrics() const;
  // What Python functions gave to log_extra in that call: by column, JSON text for each attempt.
  const std::map<std::string, std::vector<std::string>>& extras() const;

  // The SHA-256 of each file that a reward names, as it was at construction, by its path as the
  // recipe has it: a variable stays unexpanded.
  const std::map<std::string, std::string>& file_hashes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ftune
