#include "rewards/command.hpp"

#include <cstdlib>

#include <fmt/format.h>

#include "recipe/variables.hpp"
#include "support/child.hpp"
#include "support/json.hpp"

namespace ftune {

extern const char* const kRewardWorker;  // scripts/bridges/reward_worker.py
extern const char* const kMathMatch;     // scripts/bridges/math_match.py

namespace rewards {
namespace {

constexpr std::size_t shortest_secret = 6;

bool is_file(const Path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored);
}

}  // namespace

Command::Command(const RewardRecipe& reward) {
  const std::string python = reward.python.value_or(python_program());
  if (reward.type == RewardType::python) {
    words_ = python_command(python, kRewardWorker, {reward.file, reward.function});
    files_[reward.file] = reward.file;
  } else if (reward.type == RewardType::math_match) {
    words_ = python_command(python, kMathMatch, {reward.column});
  }
  for (const std::string& word : reward.run) add_word(word, "reward " + reward.name);
}

void Command::add_word(const std::string& written, const std::string& place) {
  std::string word = recipe::expand_variables(written, place);
  const std::vector<std::string> variables = recipe::variables_in(written);
  for (const std::string& name : variables) {
    const char* value = std::getenv(name.c_str());
    if (value != nullptr && std::string_view(value).size() >= shortest_secret) {
      const std::string escaped = Json(value).dump(-1, ' ', false, Json::error_handler_t::replace);
      secrets_[value] = secrets_[escaped.substr(1, escaped.size() - 2)] =
          fmt::format("${{{}}}", name);
    }
  }
  // The other words' files were found when the recipe was read.
  if (!variables.empty() && is_file(recipe::expand_home(word))) word = recipe::expand_home(word);
  const bool is_on_the_path = words_.empty() && word.find('/') == std::string::npos;
  if (!is_on_the_path && is_file(word)) files_[written] = word;
  words_.push_back(std::move(word));
}

std::string Command::conceal(std::string_view text) const {
  std::string concealed;
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view shown = rest.substr(0, 1);
    std::size_t length = 1;
    for (const auto& [value, variable] : secrets_) {
      if (value.size() <= length || !rest.starts_with(value)) continue;
      shown = variable;
      length = value.size();
    }
    concealed += shown;
    rest.remove_prefix(length);
  }
  return concealed;
}

}  // namespace rewards
}  // namespace ftune
