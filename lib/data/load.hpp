// From a recipe's files to the examples that are trained and validated on.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <string>
#include <vector>

#include "data/dataset.hpp"
#include "data/pictures/tokens.hpp"
#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune {

// What decides the rows of a validation fraction: their own content, or, in a run that began in
// checkpoint format 1, each example's tokens.
enum class SplitBy : std::uint8_t { content, tokens };

// What the data needs to know of the model.
struct ModelText {
  Path folder;  // Holds the tokenizer and the chat template. Not read for `tokens` rows.
  std::int64_t vocabulary = 0;         // A row with an id outside it is a bad row.
  std::vector<std::int32_t> stop_ids;  // From the model's configs; the tokenizer's EOS joins them.
  std::time_t now = 0;                 // Templates see the start of its day, in UTC.
  SplitBy split_by = SplitBy::content;
  Path base_folder;  // Holds config.json and the image processor, if `folder` is an adapter's.

  PictureTokens pictures(const Recipe& recipe) const {
    return {base_folder.empty() ? folder : base_folder, recipe.model.processor_args};
  }
};

struct Datasets {
  Dataset train;
  std::optional<Dataset> validation;
  std::string held_out_rows;                 // Of a validation fraction; see data/split.hpp.
  std::optional<std::string> chat_template;  // The source of the one that training rows used.
  // The tokenizer's added tokens that training examples hold, in order; none for `tokens` rows.
  std::vector<std::int32_t> special_ids;
  // The JSON object that training rows were rendered with: the recipe's, what the run decided, and
  // what all rows said themselves.
  std::string template_args = "{}";
  std::string system_prompt;               // That all training rows had, if any.
  std::string prompt_pattern;              // Their format's own, if it has one.
  std::vector<std::int32_t> turn_end_ids;  // That end the trained replies, the most frequent first.
  // With task metrics, the validation rows as prompts to reply to; see data/questions.hpp.
  std::optional<Dataset> questions;
  std::int64_t longest_reply = 0;            // Of the validation rows' own, in tokens.
  std::optional<PictureProcessor> pictures;  // Only if an example has one.
};

// Neither set is empty, and every example has a target and fits in model.max_seq_length. Logs each
// set's format and summary, and whatever was cut or left out. Throws InputError, with the bad rows
// listed together. If the objective reads prompts, the examples are those instead: they end in the
// generation prompt, have no targets, and fit in its max_prompt_length.
Datasets load_datasets(const Recipe& recipe, const ModelText& model);

}  // namespace ftune
