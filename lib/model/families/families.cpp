#include "model/families/families.hpp"

#include <map>
#include <ranges>
#include <string>

#include <fmt/ranges.h>

namespace ftune {

ModelDescription describe_model(const Config& config) {
  static const std::map<std::string, ModelDescription (*)(const Config&)> known{
      {"granite", families::granite}, {"llama", families::llama}, {"mistral", families::mistral},
      {"qwen2", families::qwen2},     {"qwen3", families::qwen3},
  };
  const auto family = known.find(config.text("model_type"));
  if (family == known.end()) {
    config.refuse("model_type",
                  fmt::format("ftune supports {}", fmt::join(std::views::keys(known), ", ")));
  }
  return family->second(config);
}

}  // namespace ftune
