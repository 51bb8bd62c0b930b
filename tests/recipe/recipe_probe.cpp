// recipe_probe load FILE [OVERRIDE...]          the recipe as resolved
// recipe_probe sft | grpo FILE [OVERRIDE...]    the same, as that command loads it
// recipe_probe changes FILE [OVERRIDE...]       the keys that the overrides change
// recipe_probe rates STEPS FILE [OVERRIDE...]   the learning rate of each step
// recipe_probe help | reference | schema
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "recipe/load.hpp"
#include "recipe/schedule.hpp"
#include "support/error.hpp"

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const auto load = [&](std::size_t file) {
    return ftune::load_recipe(words.at(file), std::span(words).subspan(file + 1));
  };
  try {
    if (words.at(0) == "load") {
      std::cout << ftune::to_yaml(load(1));
    } else if (words.at(0) == "sft" || words.at(0) == "grpo") {
      std::cout << to_yaml(
          ftune::load_recipe(words.at(1), std::span(words).subspan(2), words.at(0)));
    } else if (words.at(0) == "changes") {
      for (const auto& change : differences(ftune::read_recorded_recipe(words.at(1)), load(1))) {
        std::cout << change.key << '\n';
      }
    } else if (words.at(0) == "rates") {
      const std::int64_t steps = std::stoll(words.at(1));
      const ftune::Recipe recipe = load(2);
      for (std::int64_t step = 1; step <= steps; ++step) {
        std::cout << fmt::format("{}\n", ftune::learning_rate(recipe, step, steps));
      }
    } else if (words.at(0) == "schema") {
      std::cout << ftune::recipe_json_schema();
    } else {
      std::cout << (words.at(0) == "help" ? ftune::recipe_help() : ftune::recipe_reference());
    }
  } catch (const ftune::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
