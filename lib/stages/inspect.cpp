#include "data/inspect.hpp"

#include <cstdlib>
#include <ctime>
#include <iostream>

#include <unistd.h>

#include "recipe/objectives/declaration.hpp"
#include "setup/model_source.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"

namespace ftune {

void inspect(const Recipe& recipe, const InspectRequest& request) {
  const ModelSource source = find_model(recipe.model, recipe.lora);
  Recipe filled = recipe;
  const Datasets data =
      load_inheriting(filled, source.text(std::time(nullptr)), source.inheritance);
  if (request.validation && !data.validation) {
    throw InputError("--validation: the recipe has no validation_dataset");
  }
  const Dataset& dataset = request.validation ? *data.validation : data.train;
  if (request.json) {
    print_examples_as_json(std::cout, dataset);
  } else {
    const bool colour = isatty(STDOUT_FILENO) == 1 && std::getenv("NO_COLOR") == nullptr;
    print_examples(std::cout, dataset, source.text_folder,
                   {request.count * objective_of(recipe).examples_per_row, colour});
  }
}

}  // namespace ftune
