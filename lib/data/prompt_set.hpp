// From a GRPO recipe's files to its prompts, and the rows that its rewards see.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/prepare.hpp"

namespace ftune {

// What `Preparer::prepare` is for a recipe with a grpo section. A row keeps all of its columns, and
// gets null for those that only other rows of its set have. Its "prompt" is what TRL would pass:
// text if that was all, and a list of messages if it was a conversation or has a system prompt.
PreparedSet prepare_prompts(const DatasetRecipe& recipe, const std::string& section,
                            const std::vector<Path>& files, const ModelText& model,
                            const Tokenizer& tokenizer, std::int64_t max_length, Notes& notes);

}  // namespace ftune
