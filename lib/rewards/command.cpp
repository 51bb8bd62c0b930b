#include "rewards/command.hpp"

#include <cstdlib>
#include <ranges>

#include <fmt/format.h>

#include "recipe/variables.hpp"
#include "support/child.hpp"
#include "support/json.hpp"

namespace ftune {

extern const char* const kRewardWorker;  // scripts/bridges/reward_worker.py
extern const char* const kUserCode;      // scripts/bridges/ftune_user_code.py
extern const char* const kMathMatch;     // scripts/bridges/math_match.py

namespace rewards {
namespace {

constexpr std::size_t shortest_secret = 6;

bool is_file(const Path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored);
}

Bridge bridge_for(const RewardRecipe& reward) {
  if (reward.type == RewardType::python)
    return {kRewardWorker,
            {reward.file, reward.function, std::to_string(reward.concurrency.value_or(1))},
            {{"ftune_user_code", kUserCode}}};
  return reward.type == RewardType::math_match ? Bridge{kMathMatch, {reward.column}} : Bridge();
}

// No file is written, so each module's source is an argument, which is run before the script.
std::vector<std::string> words_for(const std::string& python, const Bridge& bridge) {
  constexpr std::string_view starter = R"(
for _ in range(int(sys.argv.pop())):
    module = sys.modules[sys.argv[-1]] = type(sys)(sys.argv[-1])
    exec(compile(sys.argv[-2], "<ftune>", "exec"), vars(module))
    del sys.argv[-2:]
exec(compile(sys.argv.pop(), "<ftune>", "exec")))";
  std::vector<std::string> arguments = bridge.arguments;
  arguments.emplace_back(bridge.source);
  for (const auto& [name, source] : bridge.modules | std::views::reverse)
    arguments.insert(arguments.end(), {std::string(source), name});
  arguments.push_back(std::to_string(bridge.modules.size()));
  return python_command(python, starter, arguments);
}

}  // namespace

Command::Command(const ProgramRecipe& program, const std::string& place, const Bridge& bridge) {
  if (!bridge.source.empty()) words_ = words_for(program.python.value_or(python_program()), bridge);
  if (!program.file.empty()) files_[program.file] = program.file;
  for (const std::string& word : program.run) add_word(word, place);
}

Command::Command(const RewardRecipe& reward)
    : Command(reward, "reward " + reward.name, bridge_for(reward)) {}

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
