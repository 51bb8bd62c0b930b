// Some of transformers' tokenizer classes take only the vocabulary, the merges and the
// post-processor from tokenizer.json, and bring the rest themselves.
#pragma once

#include <string>

#include "text/tokenizer/setting.hpp"

namespace ftune::tokenization {

// The class that AutoTokenizer would choose; empty for the one that takes the file as it is.
std::string class_name(const Setting& config, const Setting& model_config);

// What the class that AutoTokenizer would choose brings, in the layout of tokenizer.json; under
// "named_tokens", its defaults for tokenizer_config.json. Absent if the file holds as it is.
Setting class_pipeline(const Setting& file, const Setting& config, const Setting& model_config);

}  // namespace ftune::tokenization
