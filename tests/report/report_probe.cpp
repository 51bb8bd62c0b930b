// report_probe follow STEP END RECIPE [OVERRIDE...]
//     Takes the place of a run that has done STEP steps, and ends as END: finished, stopped or
//     failed. Its metrics come from standard input, and each is answered with an empty line.
#include <fstream>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "recipe/load.hpp"
#include "report/reporter.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

void follow(std::int64_t step, const std::string& end, const Recipe& recipe) {
  const RunFiles run(recipe.output_dir);
  std::string earlier;
  std::ifstream lines(run.metrics());
  std::string line;
  for (std::int64_t i = 0; i < step && std::getline(lines, line); ++i) earlier += line + '\n';
  create_directories(run.path());
  write_file(run.metrics(), earlier);
  write_file(run.recipe(), to_yaml(recipe));

  Reporter reporter(
      run, recipe,
      {.base_model = recipe.model.name, .adapter = recipe.lora.has_value(), .total_steps = 100},
      {earlier, step, step > 0});
  while (std::getline(std::cin, line)) {
    std::ofstream(run.metrics(), std::ios::app) << line << '\n';
    reporter.add(line);
    std::cout << '\n' << std::flush;
  }
  if (end == "stopped") reporter.end(RunState::stopped);
  if (end != "finished") return;
  create_directories(run.final());
  if (const auto card = reporter.card(run.final(), run.metrics()))
    write_file(run.final() / "README.md", *card);
  reporter.end(RunState::finished);
}

}  // namespace
}  // namespace ftune

int main(int count, char** arguments) {
  using namespace ftune;
  const std::vector<std::string> words(arguments + 1, arguments + count);
  try {
    follow(std::stoll(words.at(1)), words.at(2),
           load_recipe(words.at(3), std::span(words).subspan(4)));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}
