#include <algorithm>
#include <cmath>
#include <ctime>
#include <iostream>

#include "stages/commands.hpp"
#include "stages/memory_plan.hpp"
#include "stages/ranks.hpp"
#include "stages/result.hpp"
#include "stages/trained.hpp"
#include "stages/trainer.hpp"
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
  const auto trained = folder ? std::optional(find_trained(*folder, job.team())) : std::nullopt;
  const at::TensorOptions options = start_ranks(job, recipe);
  const Team& team = job.team();
  const std::time_t now = team.largest(std::time(nullptr));
  const auto setup = set_up(team, [&] {
    const ModelSource source =
        trained ? find_result(*trained, model_under(trained->model, recipe.model, overrides))
                : find_model(recipe.model, recipe.lora);
    return Setup(recipe, options.dtype().toScalarType(), source, Purpose::inference, now, team);
  });
  const MemoryPlan memory = settle_memory(*setup, options, team);
  const Model model =
      load_model(setup->source, options, Purpose::inference, recipe.seed, memory.spread(team));

  const Engine engine(model, setup->outline, memory.plan);
  const auto [loss, reward] = make_objective(*setup, engine)->validate(engine, {});
  if (!team.leads()) return;
  const std::string name = reward ? "val_reward" : "val_loss";
  const double value = reward ? *reward : loss.value_or(NAN);
  if (!std::isfinite(value)) {
    throw Error("there is no {}: {}", recipe.grpo ? "val_reward" : "val_loss",
                recipe.grpo
                    ? "no reward gave a score to any completion"
                    : "the model's loss isn't finite. Check its weights, and model.precision");
  }
  std::cout << (json ? Json{{name, value}}.dump() : fmt::format("{} {:.6f}", name, value)) << '\n';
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
