#include "rewards/derived_columns.hpp"

#include <fmt/ranges.h>

#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune::rewards {
namespace {

Json found_in(const Json& cell, const Regex& pattern) {
  const std::string text = cell.is_string() ? cell.get<std::string>() : cell.dump();
  const auto match = cell.is_null() ? std::nullopt : pattern.first_in(text);
  return match ? Json((*match)[match->size() > 1 ? 1 : 0]) : Json();
}

}  // namespace

DerivedColumns::DerivedColumns(std::span<const DerivedColumn> columns) {
  for (const DerivedColumn& column : columns) {
    try {
      columns_.emplace_back(column, Regex(column.pattern));
    } catch (const InputError& error) {
      throw InputError("derived column {}: {}", column.name, error.what());
    }
  }
}

Json DerivedColumns::added_to(Json row) const {
  for (const auto& [column, pattern] : columns_) {
    if (!row.contains(column.from)) {
      std::vector<std::string> known;
      for (const auto& item : row.items()) known.push_back(item.key());
      throw InputError(
          "derived column {}: the rows have no column \"{}\"; set its `from` to one of {}",
          column.name, column.from, fmt::join(known, ", "));
    }
    row[column.name] = found_in(row[column.from], pattern);
  }
  return row;
}

Json DerivedColumns::added_where_possible(Json row) const {
  for (const auto& [column, pattern] : columns_) {
    if (row.contains(column.from)) row[column.name] = found_in(row[column.from], pattern);
  }
  return row;
}

void DerivedColumns::check(const Rewards::Rows& rows) const {
  std::vector<std::vector<std::int64_t>> misses(columns_.size());
  for (std::int64_t index = 0; index < rows.count && !columns_.empty(); ++index) {
    const Json row = added_to(Json::parse(rows.at(index)));
    for (std::size_t i = 0; i < columns_.size(); ++i) {
      if (row[columns_[i].first.name].is_null()) misses[i].push_back(index);
    }
  }
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    if (misses[i].empty()) continue;
    const DerivedColumn& column = columns_[i].first;
    if (std::ssize(misses[i]) == rows.count) {
      throw InputError("derived column {}: its pattern matches no row's \"{}\"", column.name,
                       column.from);
    }
    log::warn(
        "derived column {}: it is null in {} of {}, whose \"{}\" its pattern doesn't match, first "
        "in {}",
        column.name, human_count(std::ssize(misses[i])), count_of(rows.count, "row"), column.from,
        rows.source(misses[i].front()));
  }
}

}  // namespace ftune::rewards
