#include "weights/peft.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <regex>

#include <fmt/format.h>

#include "support/json.hpp"
#include "weights/config.hpp"

namespace ftune::peft {
namespace {

constexpr std::string_view kPlainOnly = "ftune reads plain LoRA adapters only";

// PEFT keeps gaining variants, each switched on by a key of its own. So a key that is set is
// refused unless it is known to be read here, or to be of no consequence.
void refuse_variants(const Config& config) {
  constexpr std::array<std::string_view, 25> kUnderstood{"auto_mapping",
                                                         "base_model_name_or_path",
                                                         "bias",
                                                         "corda_config",
                                                         "ensure_weight_tying",
                                                         "eva_config",
                                                         "exclude_modules",
                                                         "inference_mode",
                                                         "init_lora_weights",
                                                         "layers_pattern",
                                                         "layers_to_transform",
                                                         "lora_alpha",
                                                         "lora_dropout",
                                                         "megatron_core",
                                                         "modules_to_save",
                                                         "peft_type",
                                                         "peft_version",
                                                         "qalora_group_size",
                                                         "r",
                                                         "revision",
                                                         "runtime_config",
                                                         "target_modules",
                                                         "target_parameters",
                                                         "task_type",
                                                         "use_rslora"};
  if (config.text("peft_type") != "LORA") config.refuse("peft_type", kPlainOnly);
  if (config.text("bias", "none") != "none") config.refuse("bias", kPlainOnly);
  if (config.is_text("init_lora_weights") && config.text("init_lora_weights") != "gaussian") {
    config.refuse("init_lora_weights",
                  "that rewrites the base weights. Convert it with PEFT first");
  }
  for (const std::string& key : config.keys()) {
    if (config.is_set(key) && std::ranges::count(kUnderstood, key) == 0) {
      config.refuse(key, kPlainOnly);
    }
  }
}

// A string is a pattern for the whole name; a list holds names.
bool selects(const Config& config, const std::string& key, const std::string& module) {
  if (!config.is_text(key)) {
    return std::ranges::any_of(config.texts(key),
                               [&](const std::string& name) { return names_module(name, module); });
  }
  try {
    return config.text(key) == "all-linear" ||
           std::regex_match(module, std::regex(config.text(key)));
  } catch (const std::regex_error&) {
    config.refuse(key, "ftune can't read this pattern. List the modules instead");
  }
}

bool in_chosen_layer(const Config& config, const std::string& module) {
  const auto layers = config.ids("layers_to_transform");
  return layers.empty() || std::ranges::any_of(layers, [&](std::int32_t layer) {
           return module.find(fmt::format(".{}.", layer)) != std::string::npos;
         });
}

}  // namespace

std::string tensor_name(std::string_view parameter) {
  return fmt::format("base_model.model.{}", parameter);
}

bool names_module(std::string_view name, std::string_view module) {
  return module == name ||
         (module.ends_with(name) && module[module.size() - name.size() - 1] == '.');
}

bool is_of_experts(std::string_view module) {
  return module.substr(0, module.rfind('.')).ends_with(".experts");
}

Base read_base(const Path& folder) {
  const Config config(folder / kConfigFile);
  return {config.text("base_model_name_or_path"), config.text("revision", "main")};
}

LoraRecipe read_settings(const Path& folder, std::span<const std::string> projections) {
  const Config config(folder / kConfigFile);
  refuse_variants(config);
  LoraRecipe lora{.rank = config.size("r", 8),
                  .alpha = config.number("lora_alpha", 8),
                  .dropout = config.number("lora_dropout", 0),
                  .rslora = config.flag("use_rslora"),
                  .also_train = config.texts("modules_to_save")};
  if (lora.dropout < 0 || lora.dropout >= 1) config.refuse("lora_dropout", "expected 0 up to 1");
  for (const std::string& module : projections) {
    const char* key = is_of_experts(module) ? "target_parameters" : "target_modules";
    if (selects(config, key, module) && !selects(config, "exclude_modules", module) &&
        in_chosen_layer(config, module)) {
      lora.targets.push_back(module);
    }
  }
  if (lora.targets.empty()) {
    config.refuse("target_modules", "this model has no such projection. Is it the adapter's base?");
  }
  return lora;
}

std::string config_text(const Base& base, const LoraRecipe& lora) {
  // Some readers insist that a whole alpha is written as one.
  const Json alpha =
      lora.alpha == std::floor(lora.alpha) ? Json(std::llround(lora.alpha)) : Json(lora.alpha);
  std::vector<std::string> modules;
  std::vector<std::string> parameters;
  for (const std::string& target : lora.targets)
    (is_of_experts(target) ? parameters : modules).push_back(target);
  Json config{{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base.name},
              {"revision", base.revision == "main" ? Json() : Json(base.revision)},
              {"inference_mode", true},
              {"r", lora.rank},
              {"lora_alpha", alpha},
              {"lora_dropout", lora.dropout},
              {"use_rslora", lora.rslora},
              {"bias", "none"},
              {"target_modules", modules},
              {"modules_to_save", lora.also_train.empty() ? Json() : Json(lora.also_train)}};
  if (!parameters.empty()) config["target_parameters"] = parameters;
  return config.dump(2) + '\n';
}

}  // namespace ftune::peft
