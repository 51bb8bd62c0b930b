// From one source's files to its examples.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "data/dataset.hpp"
#include "data/dialect.hpp"
#include "data/load.hpp"
#include "data/notes.hpp"
#include "data/row_key.hpp"
#include "data/sources.hpp"
#include "data/wording.hpp"
#include "recipe/objectives/declaration.hpp"
#include "support/json.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

struct PreparedSet {
  Dataset dataset;
  std::string origin;  // "chat rows"
  std::optional<std::string> chat_template;
  Wording shared_wording;
  std::vector<TokenId> turn_end_ids;
  // The template's, if the recipe left it open, and whether any reply has reasoning.
  std::optional<ThinkingSwitch> thinking_switch;
  bool thinks = false;
  std::vector<RowKey> row_keys;  // For each example.
};

// Whether `row` could be the header of a table of this kind of rows, which is any but prompts.
bool names_columns(const Json& row, const DatasetRecipe& recipe, RowKind kind);

// Reads and tokenizes rows on every core. The model and the notes must outlive it.
class Preparer {
 public:
  Preparer(const ModelText& model, PictureTokens pictures, std::int64_t max_length, Notes& notes)
      : model_(&model), pictures_(std::move(pictures)), max_length_(max_length), notes_(&notes) {}

  // `kind` is any but prompts.
  PreparedSet prepare(const DataSource& source, RowKind kind);

  // Empty until a row has needed it.
  const std::optional<Tokenizer>& tokenizer() const { return tokenizer_; }
  const Tokenizer& load_tokenizer();

 private:
  const ModelText* model_;
  PictureTokens pictures_;
  std::int64_t max_length_;
  Notes* notes_;
  std::optional<Tokenizer> tokenizer_;
};

}  // namespace ftune
