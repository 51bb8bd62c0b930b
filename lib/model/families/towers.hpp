// The vision towers of the families that see pictures. Each takes the whole config, and does
// nothing to a model that has no `vision_config`.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune::families {

ModelDescription with_qwen_tower(ModelDescription model, const Config& whole);
ModelDescription with_gemma3_tower(ModelDescription model, const Config& whole);
ModelDescription with_gemma4_tower(ModelDescription model, const Config& whole);
ModelDescription with_smolvlm_tower(ModelDescription model, const Config& whole);

// What those share. `describe` is called only if the model is to see pictures.
ModelDescription with_tower(ModelDescription model, const Config& whole,
                            std::vector<std::string> roots,
                            void (*describe)(const Config& whole, ModelDescription& model));

// Refuses the key unless it is a multiple of `unit`, which `why` names.
void require_multiple(const Config& config, const std::string& key, std::int64_t unit,
                      std::string_view why);

}  // namespace ftune::families
