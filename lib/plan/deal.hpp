// Sharing a step's work out among ranks, each of which works the same deal out for itself; and a
// model's layers among devices.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.hpp"
#include "support/launcher.hpp"

namespace ftune {

// The time that `tokens` take in a model of this width, in tokens with no context.
double cost_of(std::int64_t tokens, std::int64_t context, std::int64_t width);

// This rank's items, in order. The dearest go first, each to the rank with the least so far.
std::vector<std::int64_t> deal(std::span<const double> costs, const Seat& seat);

// The same, but as one run of neighbours, for items that share work. Runs follow the ranks' order.
MicroBatch deal_run(std::span<const double> costs, const Seat& seat);

// How many neighbouring layers, of these sizes, each device gets, so that the fullest uses as small
// a share of its room as can be. That may be more than all of it, and a device may get none.
std::vector<std::int64_t> deal_layers(std::span<const std::int64_t> bytes,
                                      std::span<const std::int64_t> rooms);

}  // namespace ftune
