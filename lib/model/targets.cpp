#include "model/targets.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <vector>

#include <fmt/ranges.h>

#include "model/module_names.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"
#include "weights/peft.hpp"

namespace ftune {
namespace {

using Names = std::vector<std::string>;

// Modules that share the last part of their names, such as every layer's q_proj.
struct Kind {
  std::string name;
  Names modules;
};

std::vector<Kind> by_kind(const Names& modules) {
  std::vector<Kind> kinds;
  for (const std::string& module : modules) {
    const std::string name = module.substr(module.rfind('.') + 1);
    auto kind = std::ranges::find(kinds, name, &Kind::name);
    if (kind == kinds.end()) kind = kinds.insert(kind, {name, {}});
    kind->modules.push_back(module);
  }
  return kinds;
}

Names modules_with_weights(const Model& model) {
  Names modules{model.description.head};
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.is_lora() && parameter.stands_alone)
      modules.push_back(parameter.name.substr(0, parameter.name.rfind('.')));
  }
  return modules;
}

const char* describe_base(const Model& model) {
  if (!model.packed.empty()) return ", on a 4-bit base";
  return model.fp8_groups.empty() ? "" : ", on an FP8 base";
}

Names adapted(const Model& model, Names modules) {
  std::erase_if(modules, [&](const std::string& module) { return !model.tuning.adapts(module); });
  return modules;
}

bool reaches(const std::string& name, const Names& modules) {
  return std::ranges::any_of(modules,
                             [&](const std::string& module) { return picks(name, module); });
}

bool is_among(const Model& model, const std::string& name, const Names& modules) {
  return std::ranges::any_of(
      modules, [&](const std::string& module) { return model.tuning.reaches(name, module); });
}

std::string last_part(const std::string& module) { return module.substr(module.rfind('.') + 1); }

Names tower_names(const Model& model) {
  Names names;
  if (const auto& tower = model.description.tower)
    std::ranges::transform(tower->roots, std::back_inserter(names), last_part);
  return names;
}

// A module of the tower is told by the name that would reach it, such as "visual.*.qkv".
Names names_for(const Model& model, const Names& modules) {
  Names names;
  for (const std::string& module : modules) {
    std::string name = last_part(module);
    for (const std::string& root : model.tuning.tower) {
      if (module == root || !module.starts_with(root + ".")) continue;
      const std::string inner = module.substr(root.size() + 1);
      const bool is_child = inner.find('.') == std::string::npos;
      // Each of Gemma 4's projections wraps a module named "linear".
      if (name == "linear") name = last_part(module.substr(0, module.rfind('.')));
      name = fmt::format("{}.{}{}", last_part(root), is_child ? "" : "*.", name);
    }
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

[[noreturn]] void refuse(const Model& model, std::string_view key, const std::string& name,
                         const Names& modules) {
  Names known = names_for(model, modules);
  for (const std::string& root : tower_names(model)) {
    if (std::ranges::count(known, root) == 0) known.push_back(root);
  }
  throw InputError("{} has \"{}\", which matches nothing in this model; expected any of {}.{}", key,
                   name, fmt::join(known, ", "), did_you_mean(name, known));
}

void check_unfreeze(const Model& model) {
  if (!model.description.tower && !model.tuning.unfreeze.empty()) {
    throw InputError(
        "model.unfreeze names parts of a vision tower, but ftune runs none in this model. Leave it "
        "out");
  }
  Names in_tower = modules_with_weights(model);
  std::erase_if(in_tower,
                [&](const std::string& module) { return !model.tuning.is_in_tower(module); });
  for (const std::string& name : model.tuning.unfreeze) {
    if (!is_among(model, name, in_tower)) refuse(model, "model.unfreeze", name, in_tower);
  }
}

Names outside_tower(const Tuning& tuning, Names modules) {
  std::erase_if(modules, [&](const std::string& module) { return tuning.is_in_tower(module); });
  return modules;
}

// "98 projections of visual", "27,271,680 weights of visual"
Names tower_coverage(const Model& model) {
  Names coverage;
  for (const std::string& root : model.tuning.tower) {
    std::int64_t adapters = 0;
    std::int64_t weights = 0;
    for (const Parameter& parameter : model.parameters) {
      if (!parameter.tuned || !parameter.name.starts_with(root + ".")) continue;
      if (parameter.role == Parameter::Role::lora_a) ++adapters;
      if (!parameter.is_lora()) weights += parameter.value.numel();
    }
    if (adapters > 0)
      coverage.push_back(
          fmt::format("{} of {}", count_of(adapters, "projection"), last_part(root)));
    if (weights > 0)
      coverage.push_back(fmt::format("{} weights of {}", human_count(weights), last_part(root)));
  }
  return coverage;
}

// The whole modules to list for PEFT, which saves all that lies beneath each.
void drop_children(Names& modules) {
  const Names all = modules;
  std::erase_if(modules, [&](const std::string& module) {
    return std::ranges::any_of(
        all, [&](const std::string& parent) { return module.starts_with(parent + "."); });
  });
}

}  // namespace

void join_expert_targets(const ModelDescription& model, Names& targets) {
  std::set<std::string> apart;
  Names joined;
  for (const BlockDescription& block : model.blocks) {
    const auto* experts = std::get_if<ExpertsDescription>(&block);
    if (experts == nullptr || experts->in.each.parts.size() == 1) continue;
    const std::vector<Projection>& parts = experts->in.each.parts;
    const auto is_named = [&](const Projection& part) {
      return std::ranges::count(targets, part.module) > 0;
    };
    if (!std::ranges::all_of(parts, is_named)) return;
    joined.push_back(experts->in.module);
    for (const Projection& part : parts) apart.insert(part.module);
  }
  // A shared expert has its projections apart.
  const Names others = projections(model);
  std::erase_if(targets, [&](const std::string& name) {
    return apart.contains(name) && !reaches(name, others);
  });
  targets.insert(targets.end(), joined.begin(), joined.end());
}

void expand_all(const ModelDescription& model, Tuning& tuning) {
  Names& targets = tuning.lora.value().targets;
  if (std::erase(targets, "all") == 0) return;
  std::ranges::copy(outside_tower(tuning, projections(model)), std::back_inserter(targets));
}

void check_targets(const Model& model) {
  if (!model.tuning.lora) return check_unfreeze(model);
  const LoraRecipe& lora = model.tuning.lora.value();
  const Names in_blocks = projections(model.description);
  Names adaptable = in_blocks;
  adaptable.push_back(model.description.head);
  const Names trainable = modules_with_weights(model);
  for (const std::string& name : lora.targets) {
    if (is_among(model, name, adaptable) || model.tuning.sizes.contains(name)) continue;
    if (!is_among(model, name, trainable)) refuse(model, "lora.targets", name, adaptable);
    throw InputError(
        "lora.targets has \"{}\", which takes no adapter. List it in lora.also_train "
        "to train it whole",
        name);
  }
  // A pattern may be for what only some models have, such as experts.
  for (const std::string& name : lora.exclude) {
    if (!has_wildcards(name) && !reaches(name, adaptable) && !reaches(name, trainable) &&
        !is_among(model, name, trainable))
      refuse(model, "lora.exclude", name, adaptable);
  }
  for (const std::string& name : lora.also_train) {
    if (!is_among(model, name, trainable)) refuse(model, "lora.also_train", name, trainable);
  }
  const Names reached = adapted(model, in_blocks);
  if (!reached.empty() && !model.head.adapter &&
      std::ranges::all_of(reached, [&](const std::string& module) {
        return model.description.is_in_mtp(module);
      })) {
    throw InputError(
        "the lora section adapts only the MTP module, which neither ftune nor PEFT could load "
        "afterwards. Add some of the model's own projections to lora.targets");
  }
  if (reached.empty() && !model.head.adapter) {
    throw InputError(
        "{} takes every module in lora.targets, so none gets an adapter. List each in one of them "
        "only",
        lora.exclude.empty() ? "lora.also_train" : "lora.exclude");
  }
}

std::vector<std::string> attention_targets(const ModelDescription& model) {
  std::vector<std::string> names;
  for (const BlockDescription& block : model.blocks) {
    const auto* attention = std::get_if<AttentionDescription>(&block);
    if (attention == nullptr) continue;
    for (const LinearDescription* linear : {&attention->in, &attention->out}) {
      for (const Projection& part : linear->parts) {
        const std::string name = part.module.substr(part.module.rfind('.') + 1);
        if (part.adaptable && std::ranges::count(names, name) == 0) names.push_back(name);
      }
    }
  }
  return names;
}

std::string describe_tuning(const Model& model) {
  std::int64_t all = 0;
  std::int64_t tuned = 0;
  for (const Parameter& parameter : model.parameters) {
    all += parameter.value.numel();
    if (parameter.tuned) tuned += parameter.value.numel();
  }
  for (const PackedWeight& packed : model.packed) all += packed.weight.rows * packed.weight.columns;
  const Names of_tower = tower_coverage(model);
  if (!model.tuning.lora) {
    if (!model.tower || tuned == all) return fmt::format("all {} weights", human_count(all));
    return fmt::format("{} of {} weights: the text model{}{}", human_count(tuned), human_count(all),
                       of_tower.empty() ? "; the vision tower is frozen" : ", ",
                       fmt::join(of_tower, ", "));
  }

  Names coverage;
  Names left_out;
  for (const Kind& kind : by_kind(outside_tower(model.tuning, projections(model.description)))) {
    const std::size_t reached = adapted(model, kind.modules).size();
    if (reached == 0) {
      left_out.push_back(kind.name);
    } else {
      coverage.push_back(fmt::format("{} ×{}", kind.name, reached));
    }
  }
  const peft::LoraSizes& sizes = model.tuning.sizes;
  std::string own_rank;
  if (model.tuning.lora->moe_rank_scaling) {
    own_rank = sizes.empty() ? " (no routed experts to scale it for)"
                             : fmt::format(" ({} for routed experts)", sizes.begin()->second.rank);
  }
  if (model.head.adapter) coverage.push_back(model.description.head);
  for (const std::string& name : outside_tower(model.tuning, settings_for_peft(model).also_train))
    coverage.push_back("all of " + name);
  coverage.insert(coverage.end(), of_tower.begin(), of_tower.end());
  if (model.tower && of_tower.empty()) left_out.emplace_back("the vision tower");
  for (const auto& [table, ids] : model.tuning.tokens) {
    coverage.push_back(fmt::format("{} of {}", count_of(std::ssize(ids), "row"),
                                   table.substr(table.rfind('.') + 1)));
  }
  return fmt::format(
      "LoRA of rank {}{} on {}: {} of {} weights ({:.2f}%){}{}{}", model.tuning.lora->rank,
      own_rank, fmt::join(coverage, ", "), human_count(tuned), human_count(all),
      100.0 * static_cast<double>(tuned) / static_cast<double>(all), describe_base(model),
      left_out.empty() ? "" : "; no adapter on ", fmt::join(left_out, ", "));
}

LoraRecipe settings_for_peft(const Model& model) {
  LoraRecipe lora = model.tuning.lora.value_or(LoraRecipe());
  lora.targets.clear();
  lora.exclude.clear();
  for (const Kind& kind : by_kind(projections(model.description))) {
    const Names reached = adapted(model, kind.modules);
    // A last name alone could also reach into experts, or into what is only carried along.
    const bool is_plain = reached == kind.modules && model.description.carried.empty() &&
                          !model.description.mtp && !model.description.tower &&
                          std::ranges::none_of(reached, peft::is_of_experts);
    const Names names = is_plain ? Names{kind.name} : reached;
    lora.targets.insert(lora.targets.end(), names.begin(), names.end());
  }
  if (model.head.adapter) lora.targets.push_back(model.description.head);

  // Before 0.22, PEFT matches these by any tail, so "norm" would take in "input_layernorm".
  // A tied weight is listed under both of its names.
  lora.also_train.clear();
  const ModelDescription& description = model.description;
  for (const Kind& kind : by_kind(modules_with_weights(model))) {
    for (const std::string& module : kind.modules) {
      const bool tied =
          description.tied && (module == description.head || module == description.embedding);
      const bool tuned = tied ? model.embedding.tuned : model.tuning.tunes(module);
      if (tuned && std::ranges::count(lora.also_train, module) == 0)
        lora.also_train.push_back(module);
    }
  }
  drop_children(lora.also_train);
  return lora;
}

}  // namespace ftune
