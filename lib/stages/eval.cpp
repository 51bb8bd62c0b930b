#include <ctime>
#include <iostream>

#include "stages/commands.hpp"
#include "stages/model_source.hpp"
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
  const ModelSource source = trained ? find_model({.name = find_trained(*trained).model})
                                     : find_model(recipe.model, recipe.lora);
  const Datasets data = load_datasets(recipe, source.text(std::time(nullptr)));
  const Plan plan =
      plan_for(outline_model(source, options, Purpose::inference), options.device(), recipe, data);
  const Model model = load_model(source, options, Purpose::inference, recipe.seed);

  const double loss = mean_loss(model, data.validation.value(), plan);
  std::cout << (json ? Json{{"val_loss", loss}}.dump() : fmt::format("val_loss {:.6f}", loss))
            << '\n';
}

}  // namespace ftune
