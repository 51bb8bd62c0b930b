#include "recipe/load.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "recipe/automodel/import.hpp"
#include "recipe/dataset_keys.hpp"
#include "recipe/evaluation_keys.hpp"
#include "recipe/foreign.hpp"
#include "recipe/objectives/objectives.hpp"
#include "recipe/overrides.hpp"
#include "recipe/scalars.hpp"
#include "recipe/schema.hpp"
#include "recipe/yaml.hpp"
#include "support/error.hpp"
#include "support/launcher.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace recipe {
namespace {

void check_names_in(const Section& section, const Value& entries) {
  const bool is_switch = section.switch_on != nullptr && parse_boolean(entries.text).has_value();
  if (!entries.is_map() && !entries.is_null() && !is_switch) {
    throw InputError("{}: {} is {}; expected indented lines of keys, such as \"{}: ...\"",
                     entries.place, section.name, shown(entries), section.keys.front().name);
  }
  for (const Value& entry : entries.children) {
    if (const Section* inner = section.name.empty() ? find_section(entry.key) : nullptr) {
      check_names_in(*inner, entry);
    } else if (section.find(entry.key) == nullptr) {
      refuse_unknown_key(section, entry.key, entry.place);
    }
  }
}

Value read_tree(const Path& file, Origin origin, std::span<const std::string> words,
                std::string_view objective) {
  Value root = file.empty() ? Value() : read_yaml(file, origin);
  if (root.is_null()) root = {.kind = Value::Kind::map};
  if (!root.is_map()) {
    throw InputError("{}: this is not a recipe; expected sections such as model: and dataset:",
                     root.place);
  }
  root.place = file.empty() ? command_line : file.string();
  refuse_foreign_file(root);
  const std::vector<Override> overrides = read_overrides(words);
  if (automodel::is_recipe(root)) {
    for (const ObjectiveKeys& other : objectives()) {
      const std::string& name = other.section.name;
      const auto names_it = [&](const Override& word) { return word.name.starts_with(name); };
      if (objective != name && root.find(name) == nullptr &&
          std::ranges::none_of(overrides, names_it))
        continue;
      throw InputError(
          "{}: a NeMo Automodel recipe is for `ftune sft` only; for `ftune {}`, start from one of "
          "those in recipes/",
          root.place, name);
    }
    root = automodel::import_recipe(std::move(root), overrides);
  } else {
    check_names_in(schema().front(), root);  // Before an override can cover a mistake.
    apply_overrides(root, overrides);
  }
  check_names_in(schema().front(), root);
  return root;
}

class Loader {
 public:
  Loader(const Path& file, Origin origin, std::span<const std::string> overrides,
         std::string_view objective, bool to_run)
      : root_(read_tree(file, origin, overrides, objective)),
        folder_(file.parent_path()),
        objective_(objective),
        to_run_(to_run) {
    recipe_.output_dir = "runs" / file.stem();
  }

  Recipe load() && {
    for (const Section& section : schema()) read_section(section);
    check_adapter();
    if (const auto launch = to_run_ ? find_launch() : std::nullopt)
      recipe_.distributed.ranks = launch->rank_info.ranks;
    check_strategy();
    resolve_batch_size();
    check_rates();
    const PlaceOf place_of = [this](auto section, auto key) { return place(section, key); };
    settle_objective(recipe_, place_of);
    settle_sources(recipe_, place_of);
    check_evaluation(recipe_, place_of);
    if (to_run_) mention_idle_keys();
    return std::move(recipe_);
  }

 private:
  const Value* find(std::string_view section, std::string_view key) const {
    const Value* entries = section.empty() ? &root_ : root_.find(section);
    return entries == nullptr ? nullptr : entries->find(key);
  }

  // Of the key, or else of the nearest thing to it that was written.
  const std::string& place(std::string_view section, std::string_view key = "") const {
    if (const Value* value = find(section, key)) return value->place;
    const Value* entries = root_.find(section);
    return entries == nullptr ? root_.place : entries->place;
  }

  bool is_switched_on(const Section& section) const {
    const Value* entries = root_.find(section.name);
    if (entries == nullptr) return false;
    if (entries->is_blank() || (entries->is_map() && entries->children.empty())) {
      return section.blank_means_on;
    }
    // YAML makes no difference between null and blank, so a tool may have written one for the
    // other.
    if (entries->is_null() && section.blank_means_on && entries->place != command_line) {
      log::warn("{}: {} is {}, which switches it off; write {{}} for its defaults, or false",
                entries->place, section.name, entries->text);
    }
    return entries->is_map() || parse_boolean(entries->text) == true;
  }

  bool is_wanted(const Section& section) const {
    if (objective_.empty() || find_objective(section.name) == nullptr)
      return is_switched_on(section);
    if (section.name != objective_ && is_switched_on(section)) {
      throw InputError(
          "{0}: the recipe has a {1} section; run it with `ftune {1}`, or pass --{1}=false",
          place(section.name), section.name);
    }
    return section.name == objective_;
  }

  void read_section(const Section& section) {
    if (section.switch_on != nullptr) {
      if (!is_wanted(section)) return;
      section.switch_on(recipe_);
    }
    for (const Key& key : section.keys) {
      const auto rival = std::ranges::find_if(key.rivals, [&](const std::string& name) {
        const Value* value = find(section.name, name);
        return value != nullptr && !value->is_null();
      });
      const bool replaced = rival != key.rivals.end();
      if (replaced && find(section.name, key.name) == nullptr) continue;
      const std::string unset = key.write(recipe_);
      read_key(section, key);
      if (replaced && key.write(recipe_) != unset) {
        throw InputError("{}: {} can't be used with {}; keep one of them",
                         place(section.name, key.name), section.dotted(key.name),
                         section.dotted(*rival));
      }
    }
  }

  void read_key(const Section& section, const Key& key) {
    const Context context{
        .key = section.dotted(key.name), .recipe_folder = folder_, .needs_inputs = to_run_};
    const Value* value = find(section.name, key.name);
    if (key.derive != nullptr &&
        (value == nullptr ? key.derives_unasked : lower_case(value->text) == "auto")) {
      key.derive(recipe_);
    } else if (value != nullptr && !key.read(recipe_, *value, context)) {
      throw InputError("{}: {} is {}; expected {}", value->place, context.key, shown(*value),
                       key.expected);
    } else if (value == nullptr && key.is_required) {
      throw InputError("{}: {} is missing; give {}{}", place(section.name), context.key,
                       key.expected,
                       key.rivals.empty() ? "" : ", or set " + section.dotted(key.rivals.front()));
    }
  }

  void check_adapter() const {
    if (!recipe_.model.adapter || !recipe_.lora) return;
    throw InputError(
        "{}: lora can't be used with model.adapter, which brings its own settings; remove the "
        "section, or pass --lora=false",
        place("lora"));
  }

  void check_strategy() const {
    const DistributedRecipe& distributed = recipe_.distributed;
    if (distributed.ranks == 1) return;
    if (distributed.strategy == Strategy::split_layers) {
      throw InputError(
          "{}: distributed.strategy is split_layers, which is for one process, but there are {} "
          "ranks; start one, or use shard",
          place("distributed", "strategy"), distributed.ranks);
    }
    if (distributed.ep_size > 1 && distributed.strategy == Strategy::replicate) {
      throw InputError(
          "{}: distributed.ep_size spreads the experts, but replicate gives each rank all of them; "
          "use shard, or an ep_size of 1",
          place("distributed", "ep_size"));
    }
    if (distributed.ranks > distributed.ep_size && distributed.ranks % distributed.ep_size != 0) {
      throw InputError("{}: distributed.ep_size is {}; expected a divisor of the {} ranks",
                       place("distributed", "ep_size"), distributed.ep_size, distributed.ranks);
    }
  }

  void resolve_batch_size() {
    StepSchedulerRecipe& steps = recipe_.step_scheduler;
    if (!steps.gradient_accumulation_steps) return;
    const std::string& where = place("step_scheduler", "gradient_accumulation_steps");
    if (!steps.local_batch_size) {
      throw InputError(
          "{}: step_scheduler.gradient_accumulation_steps needs a number for local_batch_size; "
          "give one, or set only global_batch_size",
          where);
    }
    const std::int64_t ranks = recipe_.distributed.ranks;
    std::int64_t product = *steps.local_batch_size * *steps.gradient_accumulation_steps;
    if (product <= std::numeric_limits<std::int32_t>::max()) product *= ranks;
    if (product > std::numeric_limits<std::int32_t>::max()) {
      throw InputError(
          "{}: an update of {} examples is too large; lower "
          "step_scheduler.gradient_accumulation_steps",
          where, product);
    }
    const Value* stated = find("step_scheduler", "global_batch_size");
    if (stated != nullptr && steps.global_batch_size != product) {
      throw InputError(
          "{}: step_scheduler.global_batch_size is {}, but local_batch_size {} times "
          "gradient_accumulation_steps {}{} is {}; make them agree, or set "
          "gradient_accumulation_steps to null",
          stated->place, steps.global_batch_size, *steps.local_batch_size,
          *steps.gradient_accumulation_steps,
          ranks > 1 ? fmt::format(" times {} ranks", ranks) : "", product);
    }
    steps.global_batch_size = product;
  }

  void check_rates() const {
    if (recipe_.lr_scheduler.min_lr <= recipe_.optimizer.lr) return;
    throw InputError("{}: lr_scheduler.min_lr is {}; expected at most optimizer.lr, which is {}",
                     place("lr_scheduler", "min_lr"), recipe_.lr_scheduler.min_lr,
                     recipe_.optimizer.lr);
  }

  // A key at its default is never mentioned, since a resolved recipe spells them all out.
  void mention_idle_keys() {
    const Recipe defaults;
    const auto idle = [&](std::string_view section, std::string_view key, std::string_view reason) {
      log::warn("{}: {}.{} has no effect, since {}", place(section, key), section, key, reason);
    };
    const StepSchedulerRecipe& steps = recipe_.step_scheduler;
    std::optional<ValidationRecipe>& validation = recipe_.validation_dataset;
    if (recipe_.model.revision != defaults.model.revision && recipe_.model.name.starts_with('/')) {
      idle("model", "revision", "the model is a folder");
    }
    if (validation && std::exchange(validation->dataset.shuffle, false)) {
      idle("validation_dataset", "shuffle", "the loss doesn't depend on the order");
    }
    if (has_idle_slice_seed(recipe_)) {
      idle(find("validation_dataset", "slice_seed") != nullptr ? "validation_dataset" : "dataset",
           "slice_seed", "no split has a slice, such as train[:100]");
    }
    if (steps.max_steps && steps.num_epochs != defaults.step_scheduler.num_epochs) {
      idle("step_scheduler", "num_epochs", "max_steps is set");
    }
    if (!validation && steps.val_every_steps != defaults.step_scheduler.val_every_steps) {
      idle("step_scheduler", "val_every_steps", "there is no validation_dataset");
    }
    if (recipe_.lr_scheduler.type == LrCurve::constant && recipe_.lr_scheduler.min_lr > 0) {
      idle("lr_scheduler", "min_lr", "the rate is constant");
    }
    const Strategy strategy = recipe_.distributed.strategy;
    const bool for_ranks = strategy == Strategy::replicate || strategy == Strategy::shard;
    if (!recipe_.distributed.devices.empty()) {
      if (for_ranks || recipe_.distributed.ranks > 1) {
        idle("distributed", "devices",
             "layers are split only on one rank, under split_layers or auto");
      } else if (recipe_.device != defaults.device) {
        log::warn("{}: device has no effect, since distributed.devices is set",
                  place("", "device"));
      }
    }
    if (recipe_.distributed.ranks == 1) {
      if (for_ranks) idle("distributed", "strategy", "there is one rank");
      if (recipe_.distributed.ep_size > 1) idle("distributed", "ep_size", "there is one rank");
      if (recipe_.dist_env != defaults.dist_env)
        idle("dist_env", "timeout_minutes", "there is one rank");
    }
    if (!recipe_.logging.wandb.empty() &&
        std::ranges::count(recipe_.logging.report_to, Logger::wandb) == 0) {
      idle("logging", "wandb", "logging.report_to doesn't list wandb");
    }
    for (const IdleKey& key : idle_in_objective(recipe_)) idle(key.section, key.name, key.reason);
    for (const IdleKey& key : idle_in_evaluation(recipe_)) idle(key.section, key.name, key.reason);
    const Value* too_long = find("dataset", "too_long");
    if (objective_of(recipe_).rows == RowKind::prompts && too_long != nullptr &&
        lower_case(too_long->text) == "truncate") {
      idle("dataset", "too_long", "a long prompt is dropped, and never cut");
    }
  }

  Value root_;
  Path folder_;
  std::string_view objective_;
  bool to_run_;
  Recipe recipe_;
};

}  // namespace
}  // namespace recipe

Recipe load_recipe(const Path& file, std::span<const std::string> overrides,
                   std::string_view objective) {
  return recipe::Loader(file, recipe::Origin::user, overrides, objective, /*to_run=*/true).load();
}

Recipe load_recorded_recipe(const Path& file, std::span<const std::string> overrides) {
  return recipe::Loader(file, recipe::Origin::record, overrides, /*objective=*/"",
                        /*to_run=*/true)
      .load();
}

Recipe read_recorded_recipe(const Path& file) {
  return recipe::Loader(file, recipe::Origin::record, {}, /*objective=*/"", /*to_run=*/false)
      .load();
}

}  // namespace ftune
