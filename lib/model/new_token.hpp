#pragma once

#include <cstdint>
#include <vector>

namespace ftune {

// One of model.add_tokens.
struct NewToken {
  std::int32_t id = 0;
  std::vector<std::int32_t> pieces;  // What its text is cut into without it.
  bool was_known = false;            // Whether the tokenizer had it already.
};

}  // namespace ftune
