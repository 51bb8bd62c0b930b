// A family turns a config.json into a description. Nothing outside this folder knows its name.
#pragma once

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune {

// Throws InputError for a family, or a setting of one, that ftune can't reproduce.
ModelDescription describe_model(const Config& config);

namespace families {

ModelDescription gemma3(const Config& whole);
ModelDescription gemma4(const Config& whole);
ModelDescription gemma4_unified(const Config& whole);
ModelDescription gpt_oss(const Config& given);
ModelDescription granite(const Config& config);
ModelDescription granite4(const Config& given);
ModelDescription lfm2(const Config& given);
ModelDescription llama(const Config& config);
ModelDescription ministral3(const Config& whole);
ModelDescription mistral(const Config& whole);
ModelDescription muse_glimmer(const Config& whole);
ModelDescription nemotron_h(const Config& config);
ModelDescription olmo3(const Config& given);
ModelDescription phi3(const Config& given);
ModelDescription qwen2(const Config& config);
ModelDescription qwen3(const Config& config);
ModelDescription qwen3_5(const Config& whole);
ModelDescription qwen3_5_moe(const Config& whole);
ModelDescription qwen3_moe(const Config& config);
ModelDescription qwen3_vl(const Config& whole);
ModelDescription qwen3_vl_moe(const Config& whole);
ModelDescription qwen4(const Config& whole);
ModelDescription qwen4_moe(const Config& whole);
ModelDescription smollm3(const Config& given);
ModelDescription smolvlm(const Config& whole);

}  // namespace families
}  // namespace ftune
