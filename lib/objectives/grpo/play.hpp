// Has a rollout take the model's side of episodes.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "rollout/rollout.hpp"
#include "tools/episodes.hpp"

namespace ftune {

// `groups` have a member for each episode, and get their prompts. One is parted where those differ.
std::vector<Request> requests_for(const Episodes& episodes, std::span<const Request> groups);

// Gives a completion for each episode, all of which have then ended, or nothing if `abandon` says
// so.
std::optional<std::vector<Completion>> play(Rollout& rollout, Episodes& episodes,
                                            std::span<const Request> requests, Sampling sampling,
                                            const std::function<bool()>& abandon = {});

}  // namespace ftune
