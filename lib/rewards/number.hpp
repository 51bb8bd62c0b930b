#pragma once

#include <optional>
#include <string_view>

namespace ftune::rewards {

// The number that `text`, in valid UTF-8, gives as its answer. All of it is read, and the first of
// these that it has decides:
//   1. the last number marked by "####", \boxed{} or <answer>;
//   2. the last number after "answer is" or "answer:";
//   3. the last number.
// docs/rewards.md lists the spellings of a number.
std::optional<double> find_answer(std::string_view text);

}  // namespace ftune::rewards
