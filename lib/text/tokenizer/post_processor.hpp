#pragma once

#include <cstddef>
#include <vector>

#include "text/tokenizer.hpp"
#include "text/tokenizer/setting.hpp"

namespace ftune::tokenization {

// The tokens that go around a single text: the "post_processor" of tokenizer.json.
struct PostProcessor {
  PostProcessor(const Setting& setting, std::size_t vocabulary_size);

  std::vector<TokenId> before;
  std::vector<TokenId> after;
};

}  // namespace ftune::tokenization
