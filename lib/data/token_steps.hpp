#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "data/mixture.hpp"
#include "data/position.hpp"

namespace ftune {

// Steps that are counted in tokens: each takes the epoch's next rows while they fit in its budget,
// and at least one. So steps differ in their rows, and epochs a little in their steps.
class TokenSteps {
 public:
  // `lengths` has the tokens of each row. A step begins at `origin`, whatever came before.
  TokenSteps(Mixture rows, std::vector<std::int64_t> lengths, std::int64_t budget,
             const DataPosition& origin);

  // The position after `step`, with its rows as the round.
  DataPosition locate(std::int64_t step) const;
  std::int64_t steps_in(std::int64_t epoch) const { return std::ssize(ends_in(epoch)); }
  // Of an epoch before the origin's, the origin's step.
  std::int64_t last_step_of(std::int64_t epoch) const;
  // In any one step of the epoch.
  std::int64_t most_rows_in(std::int64_t epoch) const;

 private:
  // The place in the epoch at which each of its steps ends.
  const std::vector<std::int64_t>& ends_in(std::int64_t epoch) const;

  Mixture rows_;
  std::vector<std::int64_t> lengths_;
  std::int64_t budget_;
  DataPosition origin_;
  std::int64_t step_before_epoch_ = 0;  // Of the origin's.
  mutable std::mutex mutex_;
  mutable std::map<std::int64_t, std::vector<std::int64_t>> ends_;  // By epoch, as they are needed.
};

}  // namespace ftune
