#pragma once

#include <cstdint>

namespace ftune {

// Where a run is in its data after `step`. A round is the steps that train on one batch.
struct DataPosition {
  std::int64_t step = 0;
  std::int64_t epoch = 0;        // From 0.
  std::int64_t seen = 0;         // The examples of that epoch so far,
  std::int64_t round_size = 0;   // of which an unfinished round has this many,
  std::int64_t round_steps = 0;  // and has had this many steps.

  bool operator==(const DataPosition&) const = default;
};

}  // namespace ftune
