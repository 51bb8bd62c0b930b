// The rows of an epoch: those of each source, as often as its weight says, in the epoch's order.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "recipe/recipe.hpp"
#include "support/random.hpp"

namespace ftune {

// It holds no table: each row follows from the seed, the epoch and its place.
class Mixture {
 public:
  // `example_counts` has the examples of each of the recipe's sources, which lie in that order.
  Mixture(const Recipe& recipe, std::span<const std::int64_t> example_counts);

  // The rows in an epoch, with repeats. Each source that has any gives at least one.
  std::int64_t size() const { return size_; }
  std::int64_t size_of(std::size_t source) const { return shares_[source].taken; }

  // Where a weight isn't whole, epochs take turns with the rows, so that all are seen equally
  // often.
  std::int64_t row_at(std::int64_t epoch, std::int64_t place) const;

 private:
  struct Share {
    std::int64_t rows = 0;
    std::int64_t taken = 0;  // In an epoch.
  };

  RandomKey key_;
  bool shuffle_;
  std::vector<Share> shares_;
  std::int64_t size_ = 0;
};

}  // namespace ftune
