// How a reward's or a tool's program is started. Its words keep their variables until here, and
// values that were read here go nowhere but to the program.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "recipe/recipe.hpp"

namespace ftune::rewards {

// A script of scripts/bridges that runs in the user's Python.
struct Bridge {
  std::string_view source;
  std::vector<std::string> arguments;
  // The name and source of each module that it imports. One may import those before it.
  std::vector<std::pair<std::string, std::string_view>> modules;
};

class Command {
 public:
  // Both throw InputError for a variable that is not set, naming `place`.
  Command(const ProgramRecipe& program, const std::string& place, const Bridge& bridge = {});
  explicit Command(const RewardRecipe& reward);

  // Empty for a reward that needs no program.
  const std::vector<std::string>& words() const { return words_; }

  // The files of the user's own that it names, by the word as the recipe has it. A path is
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
