// Load balancing: a step's work over ranks, each of which computes the same assignment for itself;
// and a model's layers over devices.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.hpp"
#include "support/launcher.hpp"

namespace ftune {

// The time that `tokens` take in a model of this width, in tokens with no context.
double cost_of(std::int64_t tokens, std::int64_t context, std::int64_t width);

// This rank's items, in order. The costliest go first, each to the rank with the least so far.
std::vector<std::int64_t> balance_over_ranks(std::span<const double> costs,
                                             const RankInfo& rank_info);

// The same, but as one run of neighbours, for items that share work. Runs follow the ranks' order.
MicroBatch balance_in_order(std::span<const double> costs, const RankInfo& rank_info);

// How many neighbouring layers, of these sizes, each device gets, so that the fullest uses as small
// a share of its room as can be. That may be more than all of it, and a device may get none.
std::vector<std::int64_t> partition_layers(std::span<const std::int64_t> bytes,
                                           std::span<const std::int64_t> rooms);

}  // namespace ftune
