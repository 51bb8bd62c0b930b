// The rewards that need no other program.
#include <algorithm>
#include <cmath>
#include <string_view>

#include "rewards/answers.hpp"
#include "rewards/number.hpp"
#include "rewards/regex.hpp"
#include "rewards/scorer.hpp"
#include "text/jinja/characters.hpp"
#include "text/utf8.hpp"

namespace ftune::rewards {
namespace {

std::string_view without_spaces(std::string_view text) {
  text.remove_prefix(utf8::leading_space(text));
  text.remove_suffix(utf8::trailing_space(text));
  return text;
}

Verdict no_verdict(const Group& group) {
  return {.scores = std::vector<std::optional<double>>(group.texts.size())};
}

template <typename Test>
Verdict one_where(const Group& group, const Test& holds) {
  Verdict verdict;
  for (const std::string& text : group.texts) verdict.scores.emplace_back(holds(text) ? 1 : 0);
  return verdict;
}

Verdict exact_match(const Group& group, const RewardRecipe& reward) {
  const auto plain = [&](std::string_view text) {
    return reward.ignore_case ? jinja::to_lower(without_spaces(text))
                              : std::string(without_spaces(text));
  };
  const std::vector<std::string> answers = answers_in(group.row, reward);
  if (answers.empty()) return no_verdict(group);
  return one_where(group, [&](const std::string& text) {
    return std::ranges::count(answers, plain(text), plain) > 0;
  });
}

Verdict number_match(const Group& group, const RewardRecipe& reward) {
  std::vector<Number> answers;
  for (const std::string& text : answers_in(group.row, reward)) {
    if (const std::optional<Number> answer = number_in_row(text)) answers.push_back(*answer);
  }
  if (answers.empty()) return no_verdict(group);
  Verdict verdict;
  for (const std::string& text : group.texts) {
    const std::optional<Number> given = number_in_completion(text);
    const bool is_right = given && std::ranges::any_of(answers, [&](const Number& answer) {
                            return is_within(reward.tolerance, *given, answer);
                          });
    verdict.scores.emplace_back(is_right ? 1 : 0);
    verdict.metrics.emplace_back("unparsed_share", given ? 0 : 1);
  }
  return verdict;
}

// A bare number is JSON too, but a model would soon learn to write nothing else.
bool is_json_object_or_list(std::string_view text) {
  text = without_spaces(text);
  // The parser takes a zero byte for the end of the text.
  return (text.starts_with('{') || text.starts_with('[')) &&
         text.find('\0') == std::string_view::npos && Json::accept(text);
}

Verdict length(const Group& group, std::int64_t target, std::int64_t longest) {
  Verdict verdict;
  for (const Attempt& attempt : group.attempts) {
    const auto miss = static_cast<double>(std::abs(std::ssize(attempt.ids) - target));
    verdict.scores.emplace_back(1 - miss / static_cast<double>(longest));
  }
  return verdict;
}

class BuiltIn : public Scorer {
 public:
  BuiltIn(RewardRecipe reward, std::int64_t longest)
      : reward_(std::move(reward)), pattern_(reward_.pattern), longest_(longest) {}

  std::optional<std::vector<Verdict>> score(std::span<const Group> groups, Moment /*moment*/,
                                            const std::function<bool()>& /*abandon*/) override {
    std::vector<Verdict> verdicts;
    verdicts.reserve(groups.size());
    for (const Group& group : groups) verdicts.push_back(judge(group));
    return verdicts;
  }

 private:
  Verdict judge(const Group& group) const {
    switch (reward_.type) {
      case RewardType::exact_match: return exact_match(group, reward_);
      case RewardType::number_match: return number_match(group, reward_);
      case RewardType::regex:
        return one_where(group, [&](const std::string& text) { return pattern_.first_in(text); });
      case RewardType::json: return one_where(group, is_json_object_or_list);
      default: return length(group, reward_.target, longest_);
    }
  }

  RewardRecipe reward_;
  Regex pattern_;
  std::int64_t longest_;
};

}  // namespace

std::unique_ptr<Scorer> make_built_in(const RewardRecipe& reward,
                                      std::int64_t max_completion_length) {
  return std::make_unique<BuiltIn>(reward, max_completion_length);
}

}  // namespace ftune::rewards
