#include <ctime>
#include <iostream>

#include "stages/commands.hpp"
#include "stages/memory_plan.hpp"
#include "stages/run_folder.hpp"
#include "stages/supervised.hpp"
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
  const Model model = load_model(source, options, Purpose::inference, recipe.seed);

  const double loss =
      mean_loss(Engine(model, setup.outline, memory.plan), setup.data.validation.value());
  std::cout << (json ? Json{{"val_loss", loss}}.dump() : fmt::format("val_loss {:.6f}", loss))
            << '\n';
}

}  // namespace ftune
