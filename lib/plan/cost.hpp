#pragma once

#include <cstdint>

#include "plan/search.hpp"

namespace ftune {

// The time that a plan adds to a step, as a share of what it takes to keep everything on the device
// and use large pieces. `offloaded` is the bytes of activations that its largest micro-batch moves.
//
// The estimates are an H100's. A slower card hides transfers and small products better, so it loses
// nothing by them.
double cost(const Workload& workload, const Plan& plan, const Relief& relief,
            std::int64_t offloaded);

// The vision tower's share of such a step. No plan changes the tower's time.
double share_of_tower(const Workload& workload);

}  // namespace ftune
