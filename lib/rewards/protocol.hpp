// The JSON lines that reward programs read and write. docs/rewards.md describes them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "rewards/command.hpp"
#include "rewards/scorer.hpp"

namespace ftune::rewards {

std::string write_request(const Group& group, Moment moment);

// Throws Error for a reply that reports an error, or doesn't score `count` completions. No
// text of either shows a secret of `command`.
Verdict read_reply(std::string_view line, std::size_t count, const Command& command);

// The start of `text`, for a message.
std::string excerpt(std::string_view text);

}  // namespace ftune::rewards
