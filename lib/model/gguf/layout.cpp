#include "model/gguf/layout.hpp"

#include <utility>

#include <fmt/format.h>

#include "model/gguf/hyperparameters.hpp"

namespace ftune::gguf {

void Layout::untie() {
  if (std::exchange(model.tied, false)) tensors.matrices.push_back(head_of(model));
}

Layout layout_of(const Config& config, ModelDescription model) {
  const Architecture architecture = architecture_for(config.text("model_type"), model);
  const Config text = config.has("text_config") ? config.section("text_config") : config;
  if (architecture.unties) model.tied = false;
  RopeTerms rope = state_rope(architecture, text, model);
  Metadata own = hyperparameters(architecture, text, model);
  own.merge(rope.keys);

  Metadata keys{{"general.architecture", std::string(architecture.name)}};
  for (auto& [key, value] : own)
    keys[fmt::format("{}.{}", architecture.name, key)] = std::move(value);
  return {std::move(keys), tensors_of(architecture, model, rope), std::move(model)};
}

}  // namespace ftune::gguf
