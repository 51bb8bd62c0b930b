// LoRA adapters as PEFT stores them.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune::peft {

inline constexpr std::string_view kConfigFile = "adapter_config.json";
inline constexpr std::string_view kWeightsFile = "adapter_model.safetensors";

// What a parameter is called in the weights file.
std::string tensor_name(std::string_view parameter);

// PEFT's rule for a list of names: the whole name of `module`, or its tail after a dot.
bool names_module(std::string_view name, std::string_view module);

// Whether `module` is a projection of all of a layer's experts, which to PEFT is no module but a
// parameter.
bool is_of_experts(std::string_view module);

struct Base {
  std::string name;
  std::string revision;
};

Base read_base(const Path& folder);

// The adapter's settings, with its patterns resolved to whole names from `projections`. A variant
// of LoRA that would give other results is refused by name.
LoraRecipe read_settings(const Path& folder, std::span<const std::string> projections);

// The text of the config file. `lora.targets` is not empty.
std::string config_text(const Base& base, const LoraRecipe& lora);

}  // namespace ftune::peft
