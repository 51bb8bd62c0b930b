// model.add_tokens
#pragma once

#include <span>
#include <string>

#include "setup/model_source.hpp"

namespace ftune {

// Gives `source` a tokenizer that has `tokens`, and room for them in its vocabulary. Throws
// InputError for one that it can't take.
void add_tokens(ModelSource& source, std::span<const std::string> tokens);

}  // namespace ftune
