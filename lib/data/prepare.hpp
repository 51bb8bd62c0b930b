// From one data set's files to its examples.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/dataset.hpp"
#include "data/load.hpp"
#include "data/notes.hpp"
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
  Json decided_arguments = Json::object();  // For the template, where the recipe left them open.
  std::vector<TokenId> turn_end_ids;
};

// Reads and tokenizes rows on every core. The model and the notes must outlive it.
class Preparer {
 public:
  Preparer(const ModelText& model, std::int64_t max_length, Notes& notes)
      : model_(&model), max_length_(max_length), notes_(&notes) {}

  // `section` is the recipe's key for the data set. `kind` is any but prompts.
  PreparedSet prepare(const DatasetRecipe& recipe, const std::string& section,
                      const std::vector<Path>& files, RowKind kind);

  // Empty until a row has needed it.
  const std::optional<Tokenizer>& tokenizer() const { return tokenizer_; }
  const Tokenizer& load_tokenizer();

 private:
  const ModelText* model_;
  std::int64_t max_length_;
  Notes* notes_;
  std::optional<Tokenizer> tokenizer_;
};

}  // namespace ftune
