#include "model/families/families.hpp"

#include <map>
#include <ranges>
#include <string>

#include <fmt/ranges.h>

namespace ftune {

ModelDescription describe_model(const Config& config) {
  static const std::map<std::string, ModelDescription (*)(const Config&)> known{
      {"gemma3", families::gemma3},         {"gemma3_text", families::gemma3},
      {"granite", families::granite},       {"llama", families::llama},
      {"ministral3", families::ministral3}, {"mistral", families::mistral},
      {"mistral3", families::ministral3},   {"nemotron_h", families::nemotron_h},
      {"qwen2", families::qwen2},           {"qwen3", families::qwen3},
      {"qwen3_moe", families::qwen3_moe},
  };
  const auto family = known.find(config.text("model_type"));
  if (family == known.end()) {
    config.refuse("model_type",
                  fmt::format("ftune supports {}", fmt::join(std::views::keys(known), ", ")));
  }
  return family->second(config);
}

}  // namespace ftune
