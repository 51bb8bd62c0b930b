#include "recipe/automodel/datasets.hpp"

#include <optional>
#include <string>
#include <string_view>

#include <fmt/format.h>

#include "recipe/scalars.hpp"
#include "recipe/slice.hpp"
#include "support/strings.hpp"

namespace ftune::recipe::automodel {
namespace {

constexpr std::string_view keeps_reasoning =
    "ftune trains on a reply's reasoning; remove the reasoning from the rows";

// In each function, `in` is the section's name and a dot: both programs call it the same.

void translate_squad(Translation& recipe, const std::string& in) {
  recipe.set(in + "format", "squad");
  const Value* name = recipe.take(in + "dataset_name");
  if (name == nullptr || name->text == "squad") {
    recipe.set(in + "path", "rajpurkar/squad");
  } else {
    recipe.set(in + "path", *name);
  }
  recipe.allow_only(in + "fp8", {"false"}, "ftune needs no padding for FP8; set it to false");
}

void translate_hellaswag(Translation& recipe, const std::string& in) {
  recipe.set(in + "format", "hellaswag");
  recipe.set(in + "chat_template", "none");
  recipe.copy(in + "path_or_dataset", in + "path");
  recipe.copy(in + "num_samples_limit", in + "limit");
}

void translate_xlam(Translation& recipe, const std::string& in) {
  recipe.set(in + "format", "xlam");
  recipe.set(in + "path", "Salesforce/xlam-function-calling-60k");
  recipe.copy(in + "dataset_name", in + "path");
  recipe.allow_only(in + "fp8", {"false"}, "ftune needs no padding for FP8; set it to false");
}

void translate_chat(Translation& recipe, const std::string& in) {
  recipe.copy(in + "path_or_dataset_id", in + "path");
  recipe.copy(in + "name", in + "subset");
  recipe.copy(in + "chat_template", in + "chat_template");
  recipe.set(in + "train_on",
             recipe.take_flag(in + "mask_history", false) ? "last_turn" : "assistant");
  recipe.allow_only(in + "mask_reasoning_content", {"false"}, keeps_reasoning);
}

void translate_agent_chat(Translation& recipe, const std::string& in) {
  for (const char* key : {"dataset_name", "path"}) recipe.copy(in + key, in + "path");
  recipe.copy(in + "revision", in + "revision");
  recipe.copy(in + "chat_template", in + "chat_template");
  recipe.set(in + "train_on",
             recipe.take_flag(in + "train_on_last_turn_only", false) ? "last_turn" : "assistant");
  if (recipe.take_flag(in + "filter_overlong", false)) recipe.set(in + "too_long", "drop");
  for (const char* key : {"filter_no_assistant", "trim_incomplete_last_turn"})
    recipe.ignore(in + key, "ftune trains only on replies");
  recipe.copy(in + "truncate_history", in + "truncate_history");
  for (const char* key : {"mask_reasoning_content", "drop_history_reasoning_content"})
    recipe.allow_only(in + key, {"false"}, keeps_reasoning);
}

void translate_column_mapped(Translation& recipe, const std::string& in) {
  recipe.set(in + "format", "completion");
  recipe.copy(in + "path_or_dataset_id", in + "path");
  recipe.copy(in + "name", in + "subset");
  recipe.copy(in + "column_mapping.answer", in + "columns.completion");
  recipe.set(in + "train_on",
             recipe.take_flag(in + "answer_only_loss_mask", true) ? "assistant" : "all");
  if (recipe.take_flag(in + "use_hf_chat_template", false)) {
    recipe.copy(in + "column_mapping.context", in + "columns.system");
    recipe.copy(in + "column_mapping.question", in + "columns.prompt");
    return;
  }
  std::string pattern;
  for (const char* key : {"column_mapping.context", "column_mapping.question"}) {
    if (const Value* column = recipe.take(in + key))
      pattern += fmt::format("{{{}}} ", column->text);
  }
  recipe.set(in + "chat_template", "none");
  recipe.set(in + "prompt_pattern", pattern);
}

// Automodel shuffles the rows before it takes a slice that counts from the start, and after any
// other. `limit` says the same as a slice of the first rows, and also counts rows nested in rows.
void translate_split(Translation& recipe, const std::string& in, bool limits_slices) {
  const Value* seed = recipe.take(in + "shuffle_seed");
  if (seed != nullptr && in == "dataset.") recipe.set("dataset.shuffle", "true");
  recipe.set(in + "slice_seed", Value());
  const Value* text = recipe.take(in + "split");
  if (text == nullptr) return recipe.set(in + "split", "train");
  const std::optional<SlicedSplit> split = parse_split(text->text);
  if (!split || text->text.find('+') != std::string::npos)
    return recipe.refuse(in + "split", kExpectedSplit);
  recipe.set(in + "split", *text);
  const std::optional<Slice>& slice = split->slice;
  if (!slice || !slice->counts_from_start()) return;
  if (seed != nullptr) return recipe.set(in + "slice_seed", *seed);
  if (slice->from || slice->to.value_or(0) == 0) return;
  recipe.set(in + "split", split->name);
  const auto rows = static_cast<double>(slice->to.value_or(0));
  if (!limits_slices || recipe.number(in + "limit_dataset_samples").value_or(rows) >= rows)
    recipe.set(in + "limit", std::to_string(slice->to.value_or(0)));
}

bool drops_long_rows(const Translation& recipe, const std::string& in) {
  const Value* filter = recipe.find(in + "filter_overlong");
  return filter != nullptr && parse_boolean(filter->text) == true;
}

void translate_tokenizer(Translation& recipe, const std::string& in) {
  const Value* model = recipe.find("model.pretrained_model_name_or_path");
  const std::string name = model == nullptr ? "" : lower_case(model->text);
  recipe.allow_only(in + "tokenizer.pretrained_model_name_or_path", {name},
                    "ftune uses the model's own tokenizer; remove it");
  const std::string side = in + "tokenizer.truncation_side";
  recipe.allow_only(side, {"left", "right"}, "expected left or right");
  if (const Value* given = recipe.find(side);
      given != nullptr && lower_case(given->text) == "left" && !drops_long_rows(recipe, in))
    recipe.set(in + "too_long", "truncate_left");
  for (const char* key : {"tokenizer._target_", "tokenizer.trust_remote_code"})
    recipe.ignore(in + key, own_kernels);
}

void translate_dataset(Translation& recipe, const std::string& section) {
  const std::string in = section + ".";
  const std::string kind = recipe.take_class(section);
  if (kind == "make_squad_dataset") {
    translate_squad(recipe, in);
  } else if (kind == "HellaSwag") {
    translate_hellaswag(recipe, in);
  } else if (kind == "make_xlam_dataset") {
    translate_xlam(recipe, in);
  } else if (kind == "ChatDataset") {
    translate_chat(recipe, in);
  } else if (kind == "make_agent_chat_dataset") {
    translate_agent_chat(recipe, in);
  } else if (kind == "ColumnMappedTextInstructionDataset") {
    translate_column_mapped(recipe, in);
  } else {
    return recipe.refuse(
        section,
        "expected a _target_ that ends in make_squad_dataset, HellaSwag, make_xlam_dataset, "
        "ChatDataset, make_agent_chat_dataset or ColumnMappedTextInstructionDataset");
  }
  const bool limits_slices = kind == "ColumnMappedTextInstructionDataset";
  if (const Value* split = recipe.find(in + "split");
      !limits_slices && split != nullptr && split->text.ends_with(']')) {
    recipe.ignore(in + "limit_dataset_samples", "the split has a slice");
  } else {
    recipe.copy(in + "limit_dataset_samples", in + "limit");
  }
  translate_split(recipe, in, limits_slices);
  translate_tokenizer(recipe, in);
  for (const char* key : {"padding", "pad_to_max_length"}) {
    recipe.ignore(in + key, "ftune never pads");
  }
  recipe.ignore(in + "start_of_turn_token", "ftune finds replies through the template");
  recipe.ignore(in + "truncation", "dataset.too_long decides on long rows");
}

}  // namespace

void translate_datasets(Translation& recipe) {
  recipe.copy("dataloader.shuffle", "dataset.shuffle");
  translate_dataset(recipe, "dataset");
  recipe.copy("dataset.seq_length", "model.max_seq_length");
  if (recipe.find("validation_dataset") != nullptr) {
    translate_dataset(recipe, "validation_dataset");
    recipe.ignore("validation_dataset.seq_length", "one length holds for both data sets");
  }

  for (const char* loader : {"dataloader", "validation_dataloader"}) {
    recipe.ignore(loader, "ftune makes its own batches");
  }
}

}  // namespace ftune::recipe::automodel
