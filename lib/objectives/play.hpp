// Has a rollout take the model's side of episodes.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "parallel/world.hpp"
#include "rollout/rollout.hpp"
#include "tools/episodes.hpp"

namespace ftune {

struct Played {
  Completion completion;
  std::optional<Episode> episode;  // Nothing if there are no tools.
};

// The stream that the row at `place` in `indices` samples from. A weight can put a row in a step
// several times, and each time it gets its own.
RandomKey key_for_row(RandomKey step, std::span<const std::int64_t> indices, std::int64_t place);

// One episode for each of `indices`, which are the rows of the members of `groups`. Throws Error
// for a prompt that the plan has no room for. Each of their waits throws Abandoned once `abandon`
// says so.
Episodes begin_episodes(const Agent& agent, const Dataset& prompts,
                        std::span<const std::int64_t> indices, std::span<const Request> groups,
                        Episodes::Rules rules, const std::function<bool()>& abandon);

// Both throw Abandoned once `abandon` says so. In the second, `groups` have a member for each
// episode, and take their prompts from those.
std::vector<Played> play(Rollout& rollout, std::span<const Request> groups,
                         const Sampling& sampling, const std::function<bool()>& abandon,
                         const Listener& listener = {});
std::vector<Played> play(Rollout& rollout, Episodes& episodes, std::span<const Request> groups,
                         Sampling sampling, const std::function<bool()>& abandon);

// Those of all ranks, in the ranks' order.
std::vector<Played> all_gather(const World& world, std::span<const Played> own);

}  // namespace ftune
