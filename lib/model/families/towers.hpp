// The vision towers of the families that see pictures. Each takes the whole config, and does
// nothing to a model that has no `vision_config`.
#pragma once

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune::families {

ModelDescription with_qwen_tower(ModelDescription model, const Config& whole);
ModelDescription with_gemma3_tower(ModelDescription model, const Config& whole);
ModelDescription with_gemma4_tower(ModelDescription model, const Config& whole);
ModelDescription with_smolvlm_tower(ModelDescription model, const Config& whole);

}  // namespace ftune::families
