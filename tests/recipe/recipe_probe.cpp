// recipe_probe load FILE [OVERRIDE...]          the recipe as resolved
// recipe_probe rates STEPS FILE [OVERRIDE...]   the learning rate of each step
// recipe_probe help | reference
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
    } else if (words.at(0) == "rates") {
      const std::int64_t steps = std::stoll(words.at(1));
      const ftune::Recipe recipe = load(2);
      for (std::int64_t step = 1; step <= steps; ++step) {
        std::cout << fmt::format("{}\n", ftune::learning_rate(recipe, step, steps));
      }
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
