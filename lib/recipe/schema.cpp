#include "recipe/schema.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {
namespace {

// Other trainers' names for our keys, too far from ours to be found by spelling.
constexpr auto foreign_names = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"batch_size", "step_scheduler.global_batch_size"},
    {"dim", "lora.rank"},
    {"dtype", "model.precision"},
    {"early_stopping_patience", "evaluation.patience"},
    {"environment_factory", "grpo.environment"},
    {"epochs", "step_scheduler.num_epochs"},
    {"exclude_modules", "lora.exclude"},
    {"learning_rate", "optimizer.lr"},
    {"lora_alpha", "lora.alpha"},
    {"lora_dropout", "lora.dropout"},
    {"max_length", "model.max_seq_length"},
    {"max_tool_calling_iterations", "grpo.max_turns"},
    {"metric_for_best_model", "evaluation.best_by"},
    {"modules_to_save", "lora.also_train"},
    {"num_train_epochs", "step_scheduler.num_epochs"},
    {"peft", "lora"},
    {"per_device_train_batch_size", "step_scheduler.local_batch_size"},
    {"pretrained_model_name_or_path", "model.name"},
    {"r", "lora.rank"},
    {"reward_funcs", "grpo.rewards"},
    {"target_modules", "lora.targets"},
});

// What may be written in a section: its keys and, at the top, the other sections.
std::vector<std::string> names_in(const Section& section) {
  std::vector<std::string> names;
  names.reserve(section.keys.size());
  for (const Key& key : section.keys) names.push_back(key.name);
  if (!section.name.empty()) return names;
  for (const Section& other : schema()) {
    if (!other.name.empty()) names.push_back(other.name);
  }
  return names;
}

std::string suggest(std::string_view name) { return fmt::format(" Did you mean \"{}\"?", name); }

std::string advice(const Section& section, const std::string& given) {
  for (const auto& [foreign, ours] : foreign_names) {
    if (given == foreign) return suggest(ours);
  }
  for (const Section& other : schema()) {
    for (const std::string& name : names_in(other)) {
      if (given == name) {
        return other.name.empty() ? " It belongs at the top, not indented."
                                  : suggest(other.dotted(name));
      }
      if (given == other.dotted(name)) {
        return fmt::format(" In a file, write {}: on an indented line under {}:", name, other.name);
      }
    }
  }
  if (std::string near = did_you_mean(given, names_in(section)); !near.empty()) return near;
  for (const Section& other : schema()) {
    for (const Key& key : other.keys) {
      // Any short name is close to any other.
      const bool near = given.size() > 4 && !did_you_mean(given, {&key.name, 1}).empty();
      if (near) return suggest(other.dotted(key.name));
    }
  }
  return fmt::format(" Expected one of {}", fmt::join(names_in(section), ", "));
}

}  // namespace

Key Key::required() && {
  is_required = true;
  return std::move(*this);
}

Key Key::automatic(void (*from_earlier_keys)(Recipe&)) && {
  derives_unasked = true;
  return std::move(*this).on_request(from_earlier_keys);
}

Key Key::on_request(void (*from_earlier_keys)(Recipe&)) && {
  derive = from_earlier_keys;
  expected += ", or auto";
  json_schema = or_word(json_schema, "auto");
  return std::move(*this);
}

Key Key::unless(std::string other) && {
  rivals.insert(rivals.begin(), std::move(other));
  return std::move(*this);
}

const Key* Section::find(std::string_view key) const {
  const auto found = std::ranges::find(keys, key, &Key::name);
  return found == keys.end() ? nullptr : &*found;
}

std::string Section::dotted(std::string_view key) const {
  return name.empty() ? std::string(key) : fmt::format("{}.{}", name, key);
}

const Section* find_section(std::string_view name) {
  const auto found = std::ranges::find(schema(), name, &Section::name);
  return name.empty() || found == schema().end() ? nullptr : &*found;
}

void refuse_unknown_key(const Section& section, const std::string& key, std::string_view place) {
  throw InputError("{}: unknown key \"{}\".{}", place, section.dotted(key), advice(section, key));
}

}  // namespace ftune::recipe
