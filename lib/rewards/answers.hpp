// The answers in a row, for the rewards that compare a completion with a column.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rewards/rewards.hpp"
#include "support/json.hpp"

namespace ftune::rewards {

// The column's value as text, or each of them if it is a list. Nulls and blanks are left out.
// Throws Error if there is no such column.
std::vector<std::string> answers_in(const Json& row, const RewardRecipe& reward);

// Throws Error unless the reward can judge by every answer that the rows have, and they have some.
// Warns of rows without one. Does nothing for a reward that reads no column.
void check_answers(const RewardRecipe& reward, const Rewards::Rows& rows);

}  // namespace ftune::rewards
