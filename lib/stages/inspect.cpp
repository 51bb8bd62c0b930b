#include "data/inspect.hpp"

#include <cstdlib>
#include <ctime>
#include <iostream>

#include <unistd.h>

#include "recipe/objectives/declaration.hpp"
#include "rewards/trust.hpp"
#include "setup/model_source.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "tools/agent.hpp"

namespace ftune {
namespace {

// Looking at a stranger's recipe must be safe.
bool may_start_tools(Recipe recipe, const InspectRequest& request) {
  std::vector<ProgramRecipe> programs;
  for (const ProgramRecipe* program : tools_in(recipe)) programs.push_back(*program);
  if (request.trust_code || is_trusted(programs)) return true;
  log::warn(
      "prompts are shown without their tools' schemas, which only the tools can give, and this "
      "account has not run those as they are now. If you trust them, pass --trust_code");
  return false;
}

// What an environment adds is known only in an episode.
Dataset with_schemas(const Dataset& prompts, const Agent& agent, bool for_validation,
                     std::int64_t shown) {
  DatasetWriter writer;
  for (std::int64_t index = 0; index < prompts.size(); ++index) {
    Example prompt = prompts[index];
    if (index < shown) {
      const Json row = agent.with_derived_columns(Json::parse(prompts.row(index)));
      prompt.ids = agent.chat(for_validation).prompt(agent.conversation_of(row)).ids;
      prompt.is_target.resize(prompt.ids.size());
    }
    writer.add(prompt, prompts.row(index));
  }
  return std::move(writer).finish();
}

}  // namespace

void inspect(const Recipe& recipe, const InspectRequest& request) {
  const ModelSource source = find_model(recipe.model, recipe.lora);
  Recipe filled = recipe;
  const ModelText text = source.text(std::time(nullptr));
  const Datasets data = load_inheriting(filled, text, source.inheritance);
  if (request.validation && !data.validation) {
    throw InputError("--validation: the recipe has no validation_dataset");
  }
  Dataset dataset = request.validation ? *data.validation : data.train;
  if (!tools_in(filled).empty() && may_start_tools(filled, request)) {
    dataset = with_schemas(dataset, Agent(filled, text), request.validation,
                           request.json ? dataset.size() : request.count);
  }
  if (request.json) {
    print_examples_as_json(std::cout, dataset);
  } else {
    const bool colour = isatty(STDOUT_FILENO) == 1 && std::getenv("NO_COLOR") == nullptr;
    print_examples(std::cout, dataset, source.text_folder,
                   {request.count * objective_of(recipe).examples_per_row, colour});
  }
}

}  // namespace ftune
