#include "model/families/towers.hpp"

#include <utility>

#include <fmt/format.h>

namespace ftune::families {

ModelDescription with_tower(ModelDescription model, const Config& whole,
                            std::vector<std::string> roots,
                            void (*describe)(const Config& whole, ModelDescription& model)) {
  if (!whole.has("vision_config")) return model;
  model.tower = vision::Description{.roots = std::move(roots)};
  model.describe_tower = [whole, describe](ModelDescription& seeing) {
    const Config config = whole.section("vision_config");
    if (config.is_set("attention_dropout"))
      config.refuse("attention_dropout", "ftune has no attention dropout. Set it to 0 there");
    describe(whole, seeing);
  };
  return model;
}

void require_multiple(const Config& config, const std::string& key, std::int64_t unit,
                      std::string_view why) {
  if (config.size(key) % unit != 0)
    config.refuse(key, fmt::format("expected a multiple of {}, {}", unit, why));
}

}  // namespace ftune::families
