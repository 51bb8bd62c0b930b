// Rows as rewards see them: JSON objects with all their columns, and the prompt.
#pragma once

#include <string>

#include "data/dataset.hpp"
#include "data/formats.hpp"

namespace ftune {

// Text if that was all, and a list of messages if it was a conversation or has a system prompt.
Json as_trl_passes_it(const Content& prompt, Json& row, const RowLayout& layout,
                      const DatasetRecipe& recipe);

// As Dataset::row gives it.
std::string row_text(const Json& row);

// A reward function takes columns as arguments, so each row gets null for those that only other
// rows have.
Dataset with_all_columns(Dataset prompts);

}  // namespace ftune
