#pragma once

#include <span>
#include <utility>
#include <vector>

#include "rewards/regex.hpp"
#include "rewards/rewards.hpp"
#include "support/json.hpp"

namespace ftune::rewards {

// Columns that a pattern finds in others: its first group, or without one its whole match.
class DerivedColumns {
 public:
  // Throws InputError for a bad pattern.
  explicit DerivedColumns(std::span<const DerivedColumn> columns);

  // `row` with them, each null where nothing matches. Throws InputError if it lacks a source.
  Json added_to(Json row) const;
  // The same, but without those whose source it lacks.
  Json added_where_possible(Json row) const;

  // Throws InputError for a pattern that matches in no row, and warns of one that misses some.
  void check(const Rewards::Rows& rows) const;

 private:
  std::vector<std::pair<DerivedColumn, Regex>> columns_;
};

}  // namespace ftune::rewards
