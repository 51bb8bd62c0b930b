#include "recipe/automodel/adapter.hpp"

#include <string>
#include <utility>
#include <vector>

#include <fnmatch.h>

namespace ftune::recipe::automodel {
namespace {

using Names = std::vector<std::string>;

// Their patterns are regular expressions in which * also stands for .*, and ours are a shell's.
Names take_patterns(Translation& recipe, const std::string& key) {
  const Value* patterns = recipe.take(key);
  if (patterns == nullptr) return {};
  Names names;
  for (const Value& pattern : patterns->is_list() ? patterns->children : std::vector{*patterns}) {
    std::string name = pattern.text;
    if (name.empty() || name.find_first_of("()[]{}|+?^$\\") != std::string::npos)
      recipe.refuse(key, "expected names, in which * is the only wildcard");
    for (std::size_t dot = name.find(".*"); dot != std::string::npos; dot = name.find(".*"))
      name.erase(dot, 1);
    names.push_back(std::move(name));
  }
  return names;
}

// To them a layer's experts are one module, which no pattern for projections reaches.
bool takes_experts(const std::string& name) {
  return name.ends_with("experts") ||
         fnmatch(("*" + name).c_str(), "model.layers.0.mlp.experts", 0) == 0;
}

void set_names(Translation& recipe, const std::string& key, const Names& names) {
  Value list{.kind = Value::Kind::list, .place = recipe.find("peft")->place};
  for (const std::string& name : names)
    list.children.push_back({.text = name, .quoted = true, .place = list.place});
  recipe.set(key, std::move(list));
}

void translate_modules(Translation& recipe) {
  Names targets = take_patterns(recipe, "peft.target_modules");
  Names excluded = take_patterns(recipe, "peft.exclude_modules");
  const bool all_linear = recipe.take_flag("peft.match_all_linear", false);
  if (!targets.empty() && !excluded.empty() && !all_linear)
    recipe.refuse("peft.exclude_modules", "Automodel takes it or target_modules; remove one");
  if (all_linear) targets.clear();

  bool has_experts = false;
  for (std::string& name : targets) {
    if (name.starts_with("*.")) name.erase(0, 2);  // Ours match after any dot.
    if (name.ends_with("shared_experts") || !takes_experts(name)) continue;
    has_experts = true;
    if (!name.ends_with('*')) name += ".*";
  }
  if (targets.empty()) targets = {all_linear || !excluded.empty() ? "*" : "*_proj"};
  if (!has_experts) excluded.emplace_back("experts.*");
  set_names(recipe, "lora.targets", targets);
  set_names(recipe, "lora.exclude", excluded);
}

}  // namespace

void translate_adapter(Translation& recipe) {
  if (recipe.find("peft") == nullptr) return;
  recipe.take_class("peft");
  recipe.set("lora.rank", "8");
  recipe.copy("peft.dim", "lora.rank");
  recipe.set("lora.alpha", "32");
  recipe.copy("peft.alpha", "lora.alpha");
  recipe.copy("peft.dropout", "lora.dropout");
  const Value* position = recipe.take("peft.dropout_position");
  if (recipe.number("peft.dropout") > 0 && (position == nullptr || position->text != "pre")) {
    recipe.warn("peft.dropout", "ftune drops an adapter's inputs, not its outputs");
  }
  translate_modules(recipe);
  recipe.allow_only("peft.use_dora", {"false"}, "ftune has no DoRA; set it to false");
  recipe.copy("peft.moe_rank_scaling", "lora.moe_rank_scaling");
  recipe.ignore("peft.lora_A_init", "adapters start as PEFT's do");
  for (const char* key : {"peft.use_triton", "peft.use_memory_efficient_lora"})
    recipe.ignore(key, own_kernels);
}

}  // namespace ftune::recipe::automodel
