#pragma once

#include <optional>
#include <string>

#include "support/files.hpp"

namespace ftune {

// A subject, and what it is to each of two tokenizers: `id 7`, `"the"` and `"a"`.
struct TokenizerDifference {
  std::string subject;
  std::string in_first;
  std::string in_second;
};

// The first id that the two folders' tokenizers spell differently, or else the first text that
// they cut differently. What they put around a text, such as a BOS, doesn't count.
std::optional<TokenizerDifference> first_difference(const Path& first, const Path& second);

}  // namespace ftune
