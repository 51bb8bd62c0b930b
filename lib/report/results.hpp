// A run's validation scores: before training, at their best, and at the end.
#pragma once

#include <string>

#include "report/history.hpp"

namespace ftune {

// `best_by`, `best_step` and `scores`, as docs/reports.md describes them. `summary` is what
// summary.json holds, or else empty.
Json results_of(const History& history, const Json& summary);

// Lines for a terminal; none if the run never validated.
std::string results_table(const Json& results);

}  // namespace ftune
