// A family turns a config.json into a description. Nothing outside this folder knows its name.
#pragma once

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune {

// Throws InputError for a family, or a setting of one, that ftune can't reproduce.
ModelDescription describe_model(const Config& config);

namespace families {

ModelDescription gemma3(const Config& whole);
ModelDescription granite(const Config& config);
ModelDescription llama(const Config& config);
ModelDescription ministral3(const Config& whole);
ModelDescription mistral(const Config& config);
ModelDescription nemotron_h(const Config& config);
ModelDescription qwen2(const Config& config);
ModelDescription qwen3(const Config& config);
ModelDescription qwen3_moe(const Config& config);

}  // namespace families
}  // namespace ftune
