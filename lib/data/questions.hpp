// The validation rows as task metrics need them: each as a prompt, with what it is to be scored by.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "data/load.hpp"
#include "data/sources.hpp"

namespace ftune {

// Sets `questions` and `longest_reply`. `sources` are those that the validation examples came from.
// A question is what comes before its row's last trained reply, as `generate` would put it. Its
// `row` is as in data/reward_rows.hpp, with that reply under kOwnReplyColumn. Throws InputError if
// no row gives one.
void add_questions(Datasets& sets, std::span<const DataSource> sources, const Recipe& recipe,
                   const ModelText& model);

// A reply without the reasoning that it starts with.
std::string answer_of(std::string_view reply);

}  // namespace ftune
