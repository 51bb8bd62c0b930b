#include "weights/peft.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <regex>
#include <sstream>
#include <utility>

#include <fmt/format.h>

#include "support/json.hpp"

namespace ftune::peft {
namespace {

constexpr std::string_view kPlainOnly = "ftune reads plain LoRA adapters only";

bool is_from_a_later_peft(const Config& config) {
  constexpr std::pair kKnown(0, 22);
  std::pair version(0, 0);
  char dot = 0;
  std::istringstream text(config.text("peft_version", ""));
  return text >> version.first >> dot >> version.second && version > kKnown;
}

// PEFT passes over keys that it doesn't know, such as other tools add. But it keeps gaining
// variants, each with a key that is named as these are.
bool switches_variant(const Config& config, const std::string& key) {
  constexpr auto kVariants =
      std::to_array<std::string_view>({"alora_invocation_tokens", "arrow_config", "kasa_config",
                                       "layer_replication", "lora_bias", "monteclora_config"});
  constexpr auto kHarmless = std::to_array<std::string_view>(
      {"astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
       "megatron_config", "runtime_config", "use_gradient_checkpointing", "use_rslora",
       "velora_config"});
  if (!config.is_set(key) || std::ranges::count(kHarmless, key) > 0) return false;
  return std::ranges::count(kVariants, key) > 0 || key.starts_with("use_") ||
         (key.ends_with("_config") && is_from_a_later_peft(config));
}

void refuse_variants(const Config& config) {
  constexpr auto kKeepBase = std::to_array<std::string_view>({"eva", "gaussian", "orthogonal"});
  if (config.text("peft_type") != "LORA") config.refuse("peft_type", kPlainOnly);
  if (config.is_text("init_lora_weights") &&
      std::ranges::count(kKeepBase, config.text("init_lora_weights")) == 0) {
    config.refuse("init_lora_weights",
                  "such an adapter is no plain LoRA on its base. Convert it with PEFT first");
  }
  for (const std::string& key : config.keys()) {
    if (switches_variant(config, key)) config.refuse(key, kPlainOnly);
  }
}

// `pattern` is Python's, and stands under `key`.
bool matches(const Config& config, const std::string& key, const std::string& pattern,
             const std::string& module) {
  try {
    return std::regex_match(module, std::regex(pattern));
  } catch (const std::regex_error&) {
    config.refuse(key, "ftune can't read this pattern. List the modules instead");
  }
}

// A string is a pattern for the whole name; a list holds names.
bool selects(const Config& config, const std::string& key, const std::string& module) {
  if (!config.is_text(key)) {
    return std::ranges::any_of(config.texts(key),
                               [&](const std::string& name) { return names_module(name, module); });
  }
  return config.text(key) == "all-linear" || matches(config, key, config.text(key), module);
}

bool in_chosen_layer(const Config& config, const std::string& module) {
  const auto layers = config.ids("layers_to_transform");
  return layers.empty() || std::ranges::any_of(layers, [&](std::int32_t layer) {
           return module.find(fmt::format(".{}.", layer)) != std::string::npos;
         });
}

// The first key of `patterns` that matches the name, or its tail after a dot.
std::optional<std::string> pattern_for(const Config& patterns, const std::string& module) {
  for (const std::string& key : patterns.keys()) {
    if (matches(patterns, key, fmt::format(R"((?:.*\.)?(?:{}))", key), module)) return key;
  }
  return std::nullopt;
}

// Some readers insist that a whole alpha is written as one.
Json alpha_of(const LoraSize& size) {
  return size.alpha == std::floor(size.alpha) ? Json(std::llround(size.alpha)) : Json(size.alpha);
}

void name_base(Json& config, const Base& base) {
  config["base_model_name_or_path"] = base.name;
  config["revision"] = base.revision == "main" ? Json() : Json(base.revision);
}

}  // namespace

std::string tensor_name(std::string_view parameter) {
  return fmt::format("{}{}", kTensorPrefix, parameter);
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
  return {config.text("base_model_name_or_path", ""), config.text("revision", "main")};
}

LoraSize size_of(const LoraRecipe& lora) {
  return {lora.rank, lora.rslora ? lora.alpha * std::sqrt(lora.rank) : lora.alpha};
}

AdapterConfig::AdapterConfig(const Path& folder) : keys_(folder / kConfigFile) {
  refuse_variants(keys_);
  lora_ = {.rank = keys_.size("r", 8),
           .alpha = keys_.number("lora_alpha", 8),
           .dropout = keys_.number("lora_dropout", 0),
           .rslora = keys_.flag("use_rslora"),
           .also_train = keys_.texts("modules_to_save")};
  if (lora_.dropout < 0 || lora_.dropout >= 1) keys_.refuse("lora_dropout", "expected 0 up to 1");
}

bool AdapterConfig::targets(const std::string& module) const {
  return selects(keys_, is_of_experts(module) ? "target_parameters" : "target_modules", module) &&
         !selects(keys_, "exclude_modules", module) && in_chosen_layer(keys_, module);
}

LoraSize AdapterConfig::size(const std::string& module) const {
  LoraRecipe own = lora_;
  const Config ranks = keys_.section("rank_pattern");
  if (const auto key = pattern_for(ranks, module)) own.rank = ranks.size(*key);
  const Config alphas = keys_.section("alpha_pattern");
  if (const auto key = pattern_for(alphas, module)) own.alpha = alphas.number(*key);
  return size_of(own);
}

std::string config_text(const Base& base, const LoraRecipe& lora, const LoraSizes& sizes,
                        const TrainableTokens& tokens) {
  std::vector<std::string> modules;
  std::vector<std::string> parameters;
  for (const std::string& target : lora.targets)
    (is_of_experts(target) ? parameters : modules).push_back(target);
  const LoraSize usual = size_of(lora);
  Json config{{"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}};
  name_base(config, base);
  config.update({{"inference_mode", true},
                 {"r", usual.rank},
                 {"lora_alpha", alpha_of(usual)},
                 {"lora_dropout", lora.dropout},
                 {"use_rslora", false},
                 {"bias", "none"},
                 {"target_modules", modules},
                 {"modules_to_save", lora.also_train.empty() ? Json() : Json(lora.also_train)}});
  if (!parameters.empty()) config["target_parameters"] = parameters;
  if (!tokens.empty()) config["trainable_token_indices"] = tokens;
  // A name is a pattern that matches itself.
  for (const auto& [module, size] : sizes) {
    if (size.rank != usual.rank) config["rank_pattern"][module] = size.rank;
    if (size.alpha != usual.alpha) config["alpha_pattern"][module] = alpha_of(size);
  }
  return config.dump(2) + '\n';
}

std::string restated_config(const Path& folder, const Base& base) {
  const AdapterConfig stored(folder);
  Json config = stored.keys().json();
  name_base(config, base);
  // With patterns, each module's alpha depends on the modules that the base has.
  if (!stored.keys().is_set("rank_pattern") && !stored.keys().is_set("alpha_pattern")) {
    config["lora_alpha"] = alpha_of(size_of(stored.lora()));
    config["use_rslora"] = false;
  }
  return config.dump(2) + '\n';
}

}  // namespace ftune::peft
