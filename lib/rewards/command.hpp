// How a reward's program is started. Its words keep their variables until here, and values that
// were read here go nowhere but to the program.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"

namespace ftune::rewards {

class Command {
 public:
  // Throws InputError for a variable that is not set.
  explicit Command(const RewardRecipe& reward);

  // Empty for a reward that needs no program.
  const std::vector<std::string>& words() const { return words_; }

  // The files of the reward's own that it names, by the word as the recipe has it. A path is
  // relative if only the program will take it for one, as in [sh, grade].
  const std::map<std::string, Path>& files() const { return files_; }

  // What the program wrote, with `${NAME}` in place of each variable's value. Values too short to
  // be secrets stay, or every 1 in a traceback would be `${LEVEL}`.
  std::string conceal(std::string_view text) const;

 private:
  void add_word(const std::string& written, const std::string& place);

  std::vector<std::string> words_;
  std::map<std::string, Path> files_;
  std::map<std::string, std::string> secrets_;  // Each spelling of a value -> `${NAME}`.
};

}  // namespace ftune::rewards
