#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "data/remarks.hpp"
#include "data/wording.hpp"
#include "support/example.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

struct EncodedRow {
  std::vector<Example> examples;
  std::vector<std::string_view> verdicts;  // For each, if they are replies that were judged.
  Remarks remarks;
  Wording wording;
  std::vector<TokenId> turn_ends;  // The token that ends each reply that is a target.
  std::optional<bool> thinks;      // For a chat, whether thinking was on for any such reply.
  // For text that may be split anywhere: how many ids, such as a BOS, start each part.
  std::optional<std::size_t> shared_start;
};

struct EncodedPrompt {
  std::vector<TokenId> ids;
  Remarks remarks;
  std::vector<Picture> pictures;
};

}  // namespace ftune
