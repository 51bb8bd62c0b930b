#include <algorithm>
#include <cmath>
#include <ctime>
#include <iostream>

#include "objectives/objective.hpp"
#include "planner/engine_for.hpp"
#include "run/ranks.hpp"
#include "run/result.hpp"
#include "run/trained.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

// An adapter runs on its own base, unless the command line names another, or its own is gone.
ModelRecipe model_under(const Path& result, ModelRecipe model, Overrides overrides) {
  const auto is_typed = [&](std::string_view key) {
    return std::ranges::any_of(overrides,
                               [&](const std::string& word) { return word.starts_with(key); });
  };
  if (!peft::is_adapter(result)) {
    // The recipe's is for its base, and a merged model has been through that.
    if (!is_typed("--model.quantization")) model.quantization = Quantization::automatic;
    return model;
  }
  if (is_typed("--model.name")) return model;
  const peft::Base own = public_name(peft::read_base(result));
  const bool is_gone =
      own.name.empty() || (own.name.starts_with('/') && !is_directory(Path(own.name)));
  if (is_gone || own.name == model.name || own == public_name({model.name, model.revision}))
    return model;
  log::info("Using the adapter's own base, {}", own.name);
  model.name.clear();
  return model;
}

void eval_on_rank(Job& job, const Recipe& recipe, const std::optional<Path>& folder, bool json,
                  Overrides overrides) {
  const auto trained = folder ? std::optional(find_trained(*folder, job.world())) : std::nullopt;
  const at::TensorOptions options = start_ranks(job, recipe);
  const World& world = job.world();
  const std::time_t now = world.largest(std::time(nullptr));
  const auto setup = set_up(world, [&] {
    const ModelSource source =
        trained ? find_result(*trained, model_under(trained->model, recipe.model, overrides))
                : find_model(recipe.model, recipe.lora);
    return Setup(recipe, options.dtype().toScalarType(), source, Purpose::inference, now, world);
  });
  const MemoryPlan memory = settle_memory(*setup, options, world);
  const Model model = load_model(setup->source, options, Purpose::inference, recipe.seed,
                                 memory.parallelism(world));

  const Engine engine = engine_for(*setup, model, memory);
  const auto saved =
      trained ? std::optional(trained->checkpoint.value_or(trained->model)) : std::nullopt;
  const auto objective = make_objective(*setup, engine, saved);
  const double value = objective->validate(engine, {});
  if (!world.leads()) return;
  const std::string name(setup->objective.validation.field);
  if (!std::isfinite(value)) {
    throw Error("there is no {}: {}", name,
                setup->rewards
                    ? "no reward gave a score to any completion"
                    : "the model's loss isn't finite. Check its weights, and model.precision");
  }
  Json all{{name, value}};
  std::string lines = fmt::format("{} {:.6f}\n", name, value);
  for (const auto& [field, figure] : objective->validation_metrics()) {
    all[field] = figure;
    lines += fmt::format("{} {:.6f}\n", field, figure);
  }
  std::cout << (json ? all.dump() + '\n' : lines);
}

}  // namespace

void eval(const Recipe& recipe, const std::optional<Path>& trained, bool json,
          Overrides overrides) {
  if (!recipe.validation_dataset) {
    throw InputError(
        "the recipe has no validation_dataset. Add one, or pass "
        "--validation_dataset.path FILE");
  }
  Job::run([&](Job& job) { eval_on_rank(job, recipe, trained, json, overrides); });
}

}  // namespace ftune
