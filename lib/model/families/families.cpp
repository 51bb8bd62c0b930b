#include "model/families/families.hpp"

#include <map>
#include <ranges>
#include <string>

#include <fmt/ranges.h>

namespace ftune {

ModelDescription describe_model(const Config& config) {
  static const std::map<std::string, ModelDescription (*)(const Config&)> known{
      {"gemma3", families::gemma3},
      {"gemma3_text", families::gemma3},
      {"gemma4", families::gemma4},
      {"gemma4_text", families::gemma4},
      {"gemma4_unified", families::gemma4_unified},
      {"gemma4_unified_text", families::gemma4_unified},
      {"gpt_oss", families::gpt_oss},
      {"granite", families::granite},
      {"granitemoehybrid", families::granite4},
      {"idefics3", families::smolvlm},
      {"lfm2", families::lfm2},
      {"llama", families::llama},
      {"ministral3", families::ministral3},
      {"mistral", families::mistral},
      {"mistral3", families::mistral},
      {"muse_glimmer", families::muse_glimmer},
      {"nemotron_h", families::nemotron_h},
      {"olmo3", families::olmo3},
      {"phi3", families::phi3},
      {"qwen2", families::qwen2},
      {"qwen3", families::qwen3},
      {"qwen3_5", families::qwen3_5},
      {"qwen3_5_moe", families::qwen3_5_moe},
      {"qwen3_5_moe_text", families::qwen3_5_moe},
      {"qwen3_5_text", families::qwen3_5},
      {"qwen3_moe", families::qwen3_moe},
      {"qwen3_vl", families::qwen3_vl},
      {"qwen3_vl_moe", families::qwen3_vl_moe},
      {"qwen4", families::qwen4},
      {"qwen4_moe", families::qwen4_moe},
      {"qwen4_moe_text", families::qwen4_moe},
      {"qwen4_text", families::qwen4},
      {"smollm3", families::smollm3},
      {"smolvlm", families::smolvlm},
  };
  const auto family = known.find(config.text("model_type"));
  if (family == known.end()) {
    config.refuse("model_type",
                  fmt::format("ftune supports {}", fmt::join(std::views::keys(known), ", ")));
  }
  return family->second(config);
}

}  // namespace ftune
