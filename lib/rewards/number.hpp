// Answers that are one number. Nothing is evaluated, so an expression such as 2\sqrt{3} is none.
// docs/rewards.md has the rules and the spellings. All text must be valid UTF-8.
#pragma once

#include <optional>
#include <string_view>

#include "rewards/outline.hpp"

namespace ftune::rewards {

// The final answer of a completion. Of these, the first that it has after any thought decides:
//   1. the last answer marked by "####", \boxed{} or <answer>;
//   2. the last one after "answer is" or "answer:";
//   3. the last number.
std::optional<Number> number_in_completion(std::string_view text);

// The answer that a row gives. It is the whole text, or marked as in 1 or 2: no guess will do.
std::optional<Number> number_in_row(std::string_view text);

bool is_within(double tolerance, const Number& one, const Number& other);

}  // namespace ftune::rewards
