// What the kinds of reward have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "rewards/rewards.hpp"
#include "support/json.hpp"

namespace ftune::rewards {

// The attempts at one prompt. A group is scored by itself, so nothing depends on how a step's
// groups are shared out.
struct Group {
  Json row;
  std::span<const Attempt> attempts;
  std::vector<std::string> texts;  // The attempts', as valid UTF-8.
};

struct Verdict {
  std::vector<std::optional<double>> scores;               // One for each attempt.
  std::vector<std::pair<std::string, double>> metrics;     // Values of one name are averaged.
  std::map<std::string, std::vector<std::string>> extras;  // JSON text for each attempt.
};

struct Moment {
  std::int64_t step;
  std::int64_t max_steps;
};

class Scorer {
 public:
  virtual ~Scorer() = default;

  // A verdict for each group, or nothing if `abandon` said so. Throws Error, which need not name
  // the reward.
  virtual std::optional<std::vector<Verdict>> score(std::span<const Group> groups, Moment moment,
                                                    const std::function<bool()>& abandon) = 0;
};

// For the types that run in this process. Throws InputError for a bad pattern.
std::unique_ptr<Scorer> make_built_in(const RewardRecipe& reward,
                                      std::int64_t max_completion_length);

// For python, command and math_match, which run in child processes.
std::unique_ptr<Scorer> make_program(const RewardRecipe& reward);

}  // namespace ftune::rewards
