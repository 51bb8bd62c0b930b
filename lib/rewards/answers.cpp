#include "rewards/answers.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "rewards/number.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "text/utf8.hpp"

namespace ftune::rewards {
namespace {

// The rows that have one kind of fault.
class Faulty {
 public:
  void add(std::int64_t index) {
    if (count_++ == 0) first_ = index;
  }

  std::int64_t count() const { return count_; }

  std::string describe_first(const Rewards::Rows& rows, const std::string& column) const {
    const std::string value = Json::parse(rows.at(first_)).at(column).dump();
    // A worked answer's result is at its end.
    constexpr std::size_t most = 80;
    const std::string shown =
        value.size() <= most ? value : "..." + utf8::repair(value.substr(value.size() - most));
    return fmt::format("{} has {}", rows.source(first_), shown);
  }

 private:
  std::int64_t count_ = 0;
  std::int64_t first_ = 0;
};

}  // namespace

std::vector<std::string> answers_in(const Json& row, const RewardRecipe& reward) {
  if (!row.contains(reward.column)) {
    std::vector<std::string> known;
    for (const auto& item : row.items()) known.push_back(item.key());
    throw Error("the rows have no column \"{}\"; set its `column` to one of {}", reward.column,
                fmt::join(known, ", "));
  }
  const Json& cell = row[reward.column];
  std::vector<std::string> answers;
  for (const Json& value : cell.is_array() ? cell : Json::array({cell})) {
    if (value.is_null() || value.is_structured()) continue;
    const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    if (utf8::leading_space(text) < text.size()) answers.push_back(text);
  }
  return answers;
}

void check_answers(const RewardRecipe& reward, const Rewards::Rows& rows) {
  const bool wants_numbers = reward.type == RewardType::number_match;
  if (!wants_numbers && reward.type != RewardType::exact_match &&
      reward.type != RewardType::math_match) {
    return;
  }
  Faulty empty;
  Faulty not_numbers;
  for (std::int64_t i = 0; i < rows.count; ++i) {
    const std::vector<std::string> answers = answers_in(Json::parse(rows.at(i)), reward);
    if (answers.empty()) empty.add(i);
    const auto is_number = [](const std::string& text) { return number_in_row(text).has_value(); };
    if (wants_numbers && !std::ranges::all_of(answers, is_number)) not_numbers.add(i);
  }
  if (not_numbers.count() > 0) {
    throw Error(
        "in {} of {}, \"{}\" is not one number: {}. For expressions, use the type math_match; for "
        "words, exact_match. In a worked answer, put #### before the result",
        human_count(not_numbers.count()), count_of(rows.count, "row"), reward.column,
        not_numbers.describe_first(rows, reward.column));
  }
  if (empty.count() == rows.count) {
    throw Error("no row has an answer as its \"{}\": {}. Set its `column`", reward.column,
                empty.describe_first(rows, reward.column));
  }
  if (empty.count() == 0) return;
  log::warn("reward {}: {} of {} rows have no answer as their \"{}\", so it passes over them: {}",
            reward.name, human_count(empty.count()), human_count(rows.count), reward.column,
            empty.describe_first(rows, reward.column));
}

}  // namespace ftune::rewards
