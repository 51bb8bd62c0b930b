// From a data set's files to its prompts, and the rows that rewards see.
#pragma once

#include "data/prepare.hpp"
#include "recipe/objectives/declaration.hpp"

namespace ftune {

// What `Preparer::prepare` is for RowKind::prompts. A row keeps all of its columns, and
// gets null for those that only other rows of its set have. Its "prompt" is what TRL would pass:
// text if that was all, and a list of messages if it was a conversation or has a system prompt.
PreparedSet prepare_prompts(const DataSource& source, const ModelText& model,
                            const Tokenizer& tokenizer, const PictureTokens& pictures,
                            const ObjectiveDeclaration& objective, Notes& notes);

}  // namespace ftune
