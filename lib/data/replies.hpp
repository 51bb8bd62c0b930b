// Examples as a prompt and a reply, for objectives that judge whole replies.
#pragma once

#include <cstdint>
#include <string_view>

#include "data/dataset.hpp"

namespace ftune {

// What `Dataset::row` gives for the examples of pairs, and for labelled ones.
inline constexpr std::string_view kChosen = "chosen";
inline constexpr std::string_view kRejected = "rejected";
inline constexpr std::string_view kDesirable = "desirable";
inline constexpr std::string_view kUndesirable = "undesirable";

// The tokens before its first target.
std::int64_t prompt_length(const Example& example);

// How the two examples of a pair go through the model: see `pack_shared`.
struct PairShape {
  PairShape(const Example& chosen, const Example& rejected);

  std::int64_t prompt;  // At least 1. If it is more, both begin with these tokens.
  std::int64_t tokens;  // The rows of the two together.
};

// In tokens. The second is for any prompt followed by any reply.
std::int64_t longest_pair(const Dataset& pairs);
std::int64_t longest_swap(const Dataset& examples);

}  // namespace ftune
