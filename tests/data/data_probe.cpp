// Runs the data layer on a recipe whose model is a folder with vocab_size and a list as
// eos_token_id in its config.json.
//
//   data_probe examples RECIPE        as JSON lines
//   data_probe show RECIPE            for people
//   data_probe totals RECIPE NOW [OVERRIDE...]   sizes and fingerprints, at a time in seconds
//   data_probe grpo RECIPE            each prompt of a GRPO recipe, with its set and its row
//   data_probe prompts RECIPE FILE    a file's rows as prompts, as JSON lines
//   data_probe prompt RECIPE TEXT     one prompt's ids
#include <ctime>
#include <iostream>
#include <string>
#include <vector>

#include "data/inspect.hpp"
#include "data/load.hpp"
#include "data/prompt.hpp"
#include "recipe/load.hpp"
#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

constexpr std::time_t now = 1'700'000'000;

Datasets load(const Recipe& recipe, std::time_t time = now) {
  const Path folder = recipe.model.name;
  const Json config = read_json(folder / "config.json");
  return load_datasets(recipe, {.folder = folder,
                                .vocabulary = config.at("vocab_size"),
                                .stop_ids = config.at("eos_token_id"),
                                .now = time});
}

void print_totals(const std::vector<std::string>& words) {
  const Datasets sets =
      load(load_recipe(words.at(1), std::span(words).subspan(3)), std::stoll(words.at(2)));
  std::cout << Json{{"examples", sets.train.size()},
                    {"last", sets.train[sets.train.size() - 1].source},
                    {"train", sets.train.fingerprint()},
                    {"validation", sets.validation ? sets.validation->fingerprint() : ""},
                    {"chat_template", sets.chat_template.value_or("")},
                    {"template_args", sets.template_args},
                    {"turn_end_ids", sets.turn_end_ids},
                    {"special_ids", sets.special_ids}}
            << '\n';
}

void print_prompt_sets(const Datasets& sets) {
  const auto print = [](const char* set, const Dataset& prompts) {
    for (std::int64_t i = 0; i < prompts.size(); ++i) {
      const Example example = prompts[i];
      std::cout << Json{{"set", set},
                        {"source", example.source},
                        {"ids", example.ids},
                        {"targets", example.target_count()},
                        {"row", Json::parse(prompts.row(i))}}
                << '\n';
    }
  };
  print("train", sets.train);
  if (sets.validation) print("validation", *sets.validation);
}

void run(const std::vector<std::string>& words) {
  const std::string& command = words.at(0);
  if (command == "totals") return print_totals(words);
  const Recipe recipe = load_recipe(words.at(1));
  if (command == "examples") return print_examples_as_json(std::cout, load(recipe).train);
  if (command == "grpo") return print_prompt_sets(load(recipe));
  if (command == "show") return print_examples(std::cout, load(recipe).train, recipe.model.name);

  const Prompter prompter(recipe.model.name, recipe.dataset, now);
  if (command == "prompt") {
    std::cout << Json(prompter.encode(words.at(2))) << '\n';
    return;
  }
  for (const PromptRow& row : prompter.read(words.at(2))) {
    std::cout << Json{{"source", row.source}, {"row", row.json}, {"ids", row.ids}} << '\n';
  }
}

}  // namespace
}  // namespace ftune

int main(int count, char** words) {
  try {
    ftune::run({words + 1, words + count});
  } catch (const ftune::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
