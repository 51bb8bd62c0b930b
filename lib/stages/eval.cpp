#include <ctime>
#include <iostream>

#include "stages/commands.hpp"
#include "stages/memory_plan.hpp"
#include "stages/ranks.hpp"
#include "stages/run_folder.hpp"
#include "stages/trainer.hpp"
#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

void eval_on_rank(Job& job, const Recipe& recipe, const std::optional<Path>& trained, bool json) {
  const std::string folder =
      job.team().from_leader([&] { return trained ? find_trained(*trained).model : Path(); });
  const at::TensorOptions options = start_ranks(job, recipe);
  const Team& team = job.team();
  const std::time_t now = team.largest(std::time(nullptr));
  const auto setup = set_up(team, [&] {
    const ModelSource source =
        trained ? find_trained_model(folder, recipe.model) : find_model(recipe.model, recipe.lora);
    return Setup(recipe, options.dtype().toScalarType(), source, Purpose::inference, now, team);
  });
  const MemoryPlan memory = settle_memory(*setup, options, team);
  const Model model =
      load_model(setup->source, options, Purpose::inference, recipe.seed, memory.spread(team));

  const Engine engine(model, setup->outline, memory.plan);
  const auto [loss, reward] = make_objective(*setup, engine)->validate(engine, {});
  if (!team.leads()) return;
  const std::string name = reward ? "val_reward" : "val_loss";
  const double value = reward ? *reward : loss.value();
  std::cout << (json ? Json{{name, value}}.dump() : fmt::format("{} {:.6f}", name, value)) << '\n';
}

}  // namespace

void eval(const Recipe& recipe, const std::optional<Path>& trained, bool json) {
  if (!recipe.validation_dataset) {
    throw InputError(
        "the recipe has no validation_dataset. Add one, or pass "
        "--validation_dataset.path FILE");
  }
  Job::run([&](Job& job) { eval_on_rank(job, recipe, trained, json); });
}

}  // namespace ftune
