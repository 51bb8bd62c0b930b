#include <ctime>
#include <iostream>

#include "stages/commands.hpp"
#include "stages/memory_plan.hpp"
#include "stages/run_folder.hpp"
#include "stages/trainer.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "tensor/device.hpp"

namespace ftune {

void eval(const Recipe& recipe, const std::optional<Path>& trained, bool json) {
  if (!recipe.validation_dataset) {
    throw InputError(
        "the recipe has no validation_dataset. Add one, or pass "
        "--validation_dataset.path FILE");
  }
  const at::TensorOptions options = open_device(recipe.device, recipe.model.precision);
  const ModelSource source = trained
                                 ? find_trained_model(find_trained(*trained).model, recipe.model)
                                 : find_model(recipe.model, recipe.lora);
  const Setup setup(recipe, options.dtype().toScalarType(), source, Purpose::inference,
                    std::time(nullptr));
  const MemoryPlan memory =
      claim_memory(setup, plan_memory(setup, target_of(options.device())), options.device());
  const Model model = load_model(setup.source, options, Purpose::inference, recipe.seed);

  const Engine engine(model, setup.outline, memory.plan);
  const auto [loss, reward] = make_objective(setup, engine)->validate(engine, {});
  const std::string name = reward ? "val_reward" : "val_loss";
  const double value = reward ? *reward : loss.value();
  std::cout << (json ? Json{{name, value}}.dump() : fmt::format("{} {:.6f}", name, value)) << '\n';
}

}  // namespace ftune
