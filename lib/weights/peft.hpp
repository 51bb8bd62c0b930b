// LoRA adapters as PEFT stores them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"
#include "support/files.hpp"
#include "weights/config.hpp"

namespace ftune::peft {

inline constexpr std::string_view kConfigFile = "adapter_config.json";
inline constexpr std::string_view kWeightsFile = "adapter_model.safetensors";
inline constexpr std::string_view kTensorPrefix = "base_model.model.";

// Whatever else it holds.
inline bool is_adapter(const Path& folder) { return exists(folder / kConfigFile); }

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

  bool operator==(const Base&) const = default;
};

// The name is empty if the config has none.
Base read_base(const Path& folder);

// One module's adapter, in plain LoRA's terms.
struct LoraSize {
  std::int64_t rank = 0;
  double alpha = 0;

  double scale() const { return alpha / static_cast<double>(rank); }
  bool operator==(const LoraSize&) const = default;
};
using LoraSizes = std::map<std::string, LoraSize, std::less<>>;  // By a module's whole name.

// By a table's module: the tokens whose rows an adapter holds, in the order of those rows. A tied
// table is listed once, as the embedding.
using TrainableTokens = std::map<std::string, std::vector<std::int32_t>, std::less<>>;

// What those rows are called, after the table's module.
inline constexpr std::string_view kTokenRows = ".token_adapter.trainable_tokens_delta";

// For rsLoRA, the alpha is the one that gives plain LoRA the same scale.
LoraSize size_of(const LoraRecipe& lora);

// An adapter_config.json. A variant of LoRA that would give other results is refused by name.
class AdapterConfig {
 public:
  explicit AdapterConfig(const Path& folder);

  const Config& keys() const { return keys_; }
  // With no targets, and `modules_to_save` as they are written.
  const LoraRecipe& lora() const { return lora_; }

  bool targets(const std::string& module) const;
  // After `rank_pattern` and `alpha_pattern`.
  LoraSize size(const std::string& module) const;

 private:
  Config keys_;
  LoraRecipe lora_;
};

// The text of the config file, always for plain LoRA, since some loaders know no other scale.
// `lora.targets` is not empty. Those of `sizes` that differ from its size become patterns.
std::string config_text(const Base& base, const LoraRecipe& lora, const LoraSizes& sizes,
                        const TrainableTokens& tokens = {});

// The text of the config file in `folder`, on another name for its base, and as plain LoRA.
std::string restated_config(const Path& folder, const Base& base);

}  // namespace ftune::peft
