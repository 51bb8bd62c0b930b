// From a GRPO recipe's files to its prompts, and the rows that its rewards see.
#pragma once

#include <vector>

#include "data/load.hpp"

namespace ftune {

// What `load_datasets` gives for a recipe with a grpo section. A row keeps all of its columns, and
// gets null for those that only other rows of its set have. Its "prompt" is what TRL would pass:
// text if that was all, and a list of messages if it was a conversation or has a system prompt.
Datasets load_prompt_sets(const Recipe& recipe, const ModelText& model,
                          const std::vector<Path>& train_files,
                          const std::vector<Path>& validation_files);

}  // namespace ftune
