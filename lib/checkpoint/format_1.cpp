#include "checkpoint/format_1.hpp"

#include "checkpoint/manifest.hpp"
#include "checkpoint/record.hpp"
#include "checkpoint/store.hpp"
#include "recipe/load.hpp"
#include "support/error.hpp"
#include "weights/peft.hpp"

namespace ftune {
namespace {

// Version 1 has only each checkpoint's own `val_loss`, which for GRPO is the negated reward. So the
// best is looked for in the checkpoints beside it.
Json best_so_far(const Path& checkpoint, const Json& record) {
  Json best = record;
  const auto validated_on = [](const Json& one) { return one.at("inputs").at(kValidationFact); };
  for (const auto& [step, path] : CheckpointStore(checkpoint.parent_path()).list()) {
    if (step >= record.at("step")) break;
    try {
      const Json other = read_json(path / kRecordFile);
      const Json loss = other.value("val_loss", Json());
      if (!loss.is_null() && validated_on(other) == validated_on(record) &&
          (best.at("val_loss").is_null() || loss < best.at("val_loss")))
        best = other;
    } catch (const InputError&) {
      continue;  // A damaged one is no candidate.
    }
  }
  if (best.at("val_loss").is_null()) return nullptr;
  const bool rewards = read_recorded_recipe(checkpoint / kRecipeFile).grpo.has_value();
  const double loss = best.at("val_loss");
  return {{"step", best.at("step")},
          {"metric", rewards ? "val_reward" : "val_loss"},
          {"value", rewards ? -loss : loss}};
}

}  // namespace

Json record_from_format_1(const Path& checkpoint) {
  Json record = read_json(checkpoint / kRecordFile);
  record["best"] = best_so_far(checkpoint, record);
  record["only_as_best"] = false;
  record["format_1_dropout"] = true;
  record["position"] = nullptr;
  record.erase("val_loss");
  return record;
}

Recipe recipe_of_checkpoint(const Path& checkpoint) {
  Recipe recipe = read_recorded_recipe(checkpoint / kRecipeFile);
  if (read_manifest(checkpoint).value().version == 1 && !peft::is_adapter(checkpoint))
    recipe.optimizer.state_precision = StatePrecision::fp32;
  return recipe;
}

}  // namespace ftune
