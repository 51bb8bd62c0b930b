#include "data/files/headerless.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <utility>

#include <fmt/ranges.h>

#include "data/files/column_profile.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Records = std::vector<TableRecord>;

struct Candidate {
  TableStyle style;
  double share;  // Of the records, those that have its columns.
};

// Each separator, with each number of cells that it gives to at least half of the records.
std::vector<Candidate> find_candidates(std::string_view text, char usual) {
  std::vector<Candidate> candidates;
  for (const char separator : {usual, '\t', ',', ';', '|'}) {
    const Records records = first_records(text, {.separator = separator, .has_blanks = true});
    std::map<std::size_t, double> counts;
    bool has_blanks = separator != '\t';
    for (const TableRecord& record : records) {
      if (!record.has_bad_quote) ++counts[record.cells.size()];
      const auto has = [&](char next) {
        return record.text.find(std::string{separator, next}) != std::string::npos;
      };
      has_blanks = has_blanks && (has(' ') || has('"'));
    }
    for (const auto& [columns, count] : counts | std::views::reverse) {
      const double share = count / static_cast<double>(records.size());
      if (share >= 0.5 && (columns > 1 || separator == usual))
        candidates.push_back({{separator, has_blanks, columns}, share});
    }
  }
  return candidates;
}

std::optional<TableStyle> most_regular(const std::vector<Candidate>& candidates) {
  if (candidates.empty()) return std::nullopt;
  return std::ranges::max_element(candidates, {}, &Candidate::share)->style;
}

bool could_be_name(std::string_view cell) {
  constexpr std::size_t longest = 40;
  constexpr std::int64_t most_blanks = 2;
  return cell.size() <= longest && std::ranges::count(cell, ' ') <= most_blanks &&
         !cell.ends_with('.') && !cell.ends_with('!');
}

// Above 0 if `first` is like the cells below it, and below 0 if it is more like their name.
int likeness(std::string_view first, const ColumnProfile& below) {
  if (first.empty()) return 0;
  if (below.holds_labels()) return below.values().contains(first) ? 3 : -2;
  if (below.is_numeric()) return is_number(first) ? 2 : -3;
  return could_be_name(first) ? -1 : 1;
}

// Without names, pandas writes the columns' numbers.
bool counts_columns(const TableRecord& record) {
  std::size_t number = 0;
  return std::ranges::all_of(record.cells, [&](const std::string& cell) {
    return cell.empty() || cell == std::to_string(number++);
  });
}

std::vector<std::string> names_for(const std::vector<ColumnProfile>& columns) {
  std::vector<std::string> names;
  std::vector<std::size_t> labels;
  std::vector<std::size_t> texts;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    names.push_back(fmt::format("column_{}", i + 1));
    if (columns[i].holds_labels()) labels.push_back(i);
    if (!columns[i].is_numeric()) texts.push_back(i);
  }
  const auto bytes = [&](std::size_t i) { return columns[i].bytes(); };
  if (!labels.empty() && columns.size() > 1) {
    const std::size_t label = std::ranges::min(labels, {}, bytes);
    names[label] = "label";
    std::erase(texts, label);
    if (!texts.empty()) names[std::ranges::max(texts, {}, bytes)] = "text";
  } else if (texts.size() == 1) {
    names[texts.front()] = "text";
  } else if (texts.size() == 2) {
    names[texts.front()] = "prompt";
    names[texts.back()] = "completion";
  }
  return names;
}

}  // namespace

std::optional<TableStyle> find_style(std::string_view text, char usual, std::size_t columns) {
  std::vector<Candidate> candidates = find_candidates(text, usual);
  std::erase_if(candidates, [&](const Candidate& one) { return one.style.columns != columns; });
  return most_regular(candidates);
}

TableStyle find_style(std::string_view text, char usual) {
  std::vector<Candidate> candidates = find_candidates(text, usual);
  std::erase_if(candidates, [&](const Candidate& one) {
    constexpr double nearly_all = 0.9;
    return one.style.columns == 1 || (one.style.separator != usual && one.share < nearly_all);
  });
  return most_regular(candidates).value_or(TableStyle{.separator = usual, .columns = 1});
}

std::vector<std::string> name_columns(std::string_view text, TableStyle style) {
  Records records = first_records(text, style);
  const auto is_title = [&](const TableRecord& record) {
    return record.cells.size() < style.columns;
  };
  records.erase(records.begin(), std::ranges::find_if_not(records, is_title));
  if (records.size() < 2 || style.columns > most_columns) return {};
  const TableRecord& first = records.front();
  if (first.cells.size() != style.columns || counts_columns(first)) return {};
  std::vector<ColumnProfile> columns(style.columns);
  const auto add = [&](const TableRecord& record) {
    for (std::size_t i = 0; i < std::min(record.cells.size(), columns.size()); ++i)
      columns[i].add(record.cells[i]);
  };
  for (const TableRecord& record : records) {
    if (record.cells != first.cells) add(record);  // Joined files repeat their header.
  }
  int votes = 0;
  for (std::size_t i = 0; i < columns.size(); ++i)
    votes += likeness(trim(first.cells[i]), columns[i]);
  if (votes <= 0) return {};
  add(first);
  return names_for(columns);
}

MissingHeader::MissingHeader(std::string_view file, std::vector<std::string> names)
    : InputError(
          "{}: the table has no header, as its first line is a row like the others. Name its "
          "columns, as in `column_names: [{}]`, or have `ftune init` write a recipe that does",
          file, fmt::join(names, ", ")),
      column_names_(std::move(names)) {}

}  // namespace ftune
