#include "recipe/automodel/batches.hpp"

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "recipe/scalars.hpp"
#include "support/strings.hpp"

namespace ftune::recipe::automodel {
namespace {

constexpr std::int64_t kDefaultBatch = 32;

// Refuses all but a whole number from `least` up, and then gives nothing.
std::optional<std::int64_t> take_count(Translation& recipe, const std::string& key,
                                       std::int64_t least = 1) {
  const Value* value = recipe.take(key);
  if (value == nullptr) return std::nullopt;
  const std::optional<std::int64_t> count = parse_integer(value->text);
  if (count >= least && count <= std::numeric_limits<std::int32_t>::max()) return count;
  recipe.refuse(key, "expected a whole number from " + std::to_string(least) + " up");
  return std::nullopt;
}

std::string word_at(const Translation& recipe, const std::string& key, const char* otherwise) {
  const Value* value = recipe.find(key);
  return value == nullptr ? otherwise : lower_case(value->text);
}

// Automodel pads and cuts a row first, and then drops it if it is longer than a pack.
void translate_packs(Translation& recipe, std::int64_t pack) {
  const std::int64_t packs =
      take_count(recipe, "step_scheduler.global_batch_size").value_or(kDefaultBatch);
  const std::int64_t length = take_count(recipe, "dataset.seq_length").value_or(pack + 1);
  if (length <= pack && word_at(recipe, "dataset.padding", "") == "max_length") {
    recipe.set("step_scheduler.global_batch_size", std::to_string(packs * (pack / length)));
  } else {
    recipe.set("step_scheduler.global_batch_tokens", std::to_string(packs * pack));
  }
  const std::string truncation = word_at(recipe, "dataset.truncation", "false");
  if (length > pack || truncation == "false" || truncation == "do_not_truncate") {
    recipe.set("model.max_seq_length", std::to_string(pack));
    recipe.set("dataset.too_long", "drop");
  }
  if (recipe.take_class("dataset") == "HellaSwag" &&
      word_at(recipe, "dataset.pad_to_max_length", "true") != "false") {
    recipe.warn("packed_sequence.packed_sequence_size",
                "Automodel pads HellaSwag's rows before it packs them. ftune doesn't, so the same "
                "tokens hold more rows");
  }
  const auto most_packs = take_count(recipe, "packed_sequence.max_packs");
  const auto steps = take_count(recipe, "step_scheduler.max_steps");
  if (most_packs && (!steps || *steps * packs > *most_packs)) {
    recipe.refuse("packed_sequence.max_packs",
                  "ftune limits a data set by its rows; remove it, and set dataset.limit");
  }
  recipe.allow_only("packed_sequence.prepacked", {"false"}, "ftune packs the rows itself");
  recipe.ignore("step_scheduler.local_batch_size", "ftune makes its own batches");
}

}  // namespace

void translate_batches(Translation& recipe) {
  recipe.ignore("packed_sequence", "ftune makes its own batches");
  const auto pack = take_count(recipe, "packed_sequence.packed_sequence_size", /*least=*/0);
  if (pack && *pack > 0) return translate_packs(recipe, *pack);
  recipe.set("step_scheduler.global_batch_size", std::to_string(kDefaultBatch));
  for (const std::string key : {"global_batch_size", "local_batch_size"})
    recipe.copy("step_scheduler." + key, "step_scheduler." + key);
}

}  // namespace ftune::recipe::automodel
