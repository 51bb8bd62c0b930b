// The JSON lines that reward programs read and write. docs/rewards.md describes them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "rewards/command.hpp"
#include "rewards/scorer.hpp"

namespace ftune::rewards {

std::string write_request(const Group& group, Moment moment);

struct Reply {
  Verdict verdict;
  std::optional<std::string> error;  // In place of a verdict.
  std::optional<std::int64_t> concurrency;
};

// Throws Error for a reply that neither reports an error nor scores `count` completions. No text
// of either shows a secret of `command`.
Reply read_reply(std::string_view line, std::size_t count, const Command& command);

// What any program wrote, likewise concealed; no object if it isn't JSON. Throws Error if it is so
// deep that writing it would overflow.
Json parse_line(std::string_view line, const Command& command);

// The reply's offer to take several requests at once, if it makes one.
std::optional<std::int64_t> concurrency_in(const Json& reply);

// The start of `text`, for a message.
std::string excerpt(std::string_view text);

}  // namespace ftune::rewards
