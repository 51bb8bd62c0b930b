// Some of transformers' tokenizer classes take only the vocabulary, the merges and the
// post-processor from tokenizer.json, and bring the rest themselves.
#pragma once

#include "text/tokenizer/setting.hpp"

namespace ftune::tokenization {

// What the class that AutoTokenizer would choose brings, in the layout of tokenizer.json; under
// "named_tokens", its defaults for tokenizer_config.json. Absent if the file holds as it is.
Setting class_pipeline(const Setting& file, const Setting& config, const Setting& model_config);

}  // namespace ftune::tokenization
