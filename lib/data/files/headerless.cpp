#include "data/files/headerless.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include <fmt/ranges.h>

#include "data/files/column_profile.hpp"
#include "data/json_text.hpp"
#include "data/unread.hpp"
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
         cell.find('\n') == std::string_view::npos && !cell.ends_with('.') && !cell.ends_with('!');
}

// The cells under one of the first record's.
class Column {
 public:
  void add(std::string_view cell) {
    profile_.add(cell);
    if (cell.empty()) return;
    ++cells_;
    if (!could_be_name(cell)) ++sentences_;
    values_.emplace(cell);
  }

  const ColumnProfile& profile() const { return profile_; }

  // Also if they are more than a classifier may have.
  bool holds_labels() const {
    return profile_.holds_labels() ||
           (cells_ > 0 && sentences_ == 0 && cells_ >= 2 * std::ssize(values_));
  }
  bool has_label(std::string_view cell) const { return holds_labels() && values_.contains(cell); }

  // Above 0 if `first` is like these cells, and below 0 if it is more like their name. A sentence
  // shows nothing, since forms have questions for names.
  int likeness(std::string_view first) const {
    if (first.empty()) return 0;
    if (has_label(first)) return 3;
    if (profile_.holds_labels()) return -2;
    if (profile_.is_numeric()) return is_number(first) ? 2 : -3;
    return could_be_name(first) ? -1 : 0;
  }

  // Whether `first` can hardly be one of these cells.
  bool is_named_by(std::string_view first) const {
    if (first.empty() || has_label(first)) return false;
    if (profile_.is_numeric()) return !is_number(first);
    return holds_labels() && (lower_case(first) == "label" || names_label(first));
  }

  // A few words are a name only above many cells that are longer.
  bool may_be_named_by(std::string_view first) const {
    constexpr std::int64_t rarely = 20;
    return could_be_name(first) && (first.find(' ') == std::string_view::npos || holds_labels() ||
                                    (cells_ - sentences_ + 1) * rarely <= cells_);
  }

 private:
  ColumnProfile profile_;
  std::set<std::string, std::less<>> values_;
  std::int64_t cells_ = 0;
  std::int64_t sentences_ = 0;
};

FirstRecord::Kind kind_of(const std::vector<std::string>& cells,
                          const std::vector<Column>& columns) {
  int votes = 0;
  bool has_name = false;
  bool has_only_names = true;
  bool stands_out = false;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    const Column& below = columns[i];
    votes += below.likeness(cells[i]);
    has_name = has_name || below.is_named_by(cells[i]);
    has_only_names = has_only_names && below.may_be_named_by(cells[i]);
    stands_out = stands_out || below.profile().is_prose() || below.profile().holds_labels();
  }
  if (votes > 0) return FirstRecord::Kind::row;
  return has_name || (has_only_names && stands_out) ? FirstRecord::Kind::header
                                                    : FirstRecord::Kind::unclear;
}

// Without names, pandas writes the columns' numbers.
bool counts_columns(const TableRecord& record) {
  std::size_t number = 0;
  return std::ranges::all_of(record.cells, [&](const std::string& cell) {
    return cell.empty() || cell == std::to_string(number++);
  });
}

std::vector<std::string> names_for(const std::vector<Column>& columns) {
  std::vector<std::string> names;
  std::vector<std::size_t> labels;
  std::vector<std::size_t> texts;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    names.push_back(fmt::format("column_{}", i + 1));
    if (columns[i].holds_labels()) labels.push_back(i);
    if (!columns[i].profile().is_numeric()) texts.push_back(i);
  }
  const auto bytes = [&](std::size_t i) { return columns[i].profile().bytes(); };
  if (!labels.empty() && columns.size() > 1) {
    const std::size_t label = std::ranges::min(labels, {}, [&](std::size_t i) {
      return std::pair(!columns[i].profile().holds_labels(), bytes(i));
    });
    // Labels that are too many to list in a classifier's instruction are replies like any other.
    const bool are_few = columns[label].profile().holds_labels();
    names[label] = are_few ? "label" : "completion";
    std::erase(texts, label);
    if (!texts.empty()) names[std::ranges::max(texts, {}, bytes)] = are_few ? "text" : "prompt";
  } else if (texts.size() == 1) {
    names[texts.front()] = "text";
  } else if (texts.size() == 2) {
    names[texts.front()] = "prompt";
    names[texts.back()] = "completion";
  }
  return names;
}

std::string advice_on(const FirstRecord& first) {
  const std::string key = fmt::format("`column_names: [{}]`", fmt::join(first.column_names, ", "));
  if (first.kind == FirstRecord::Kind::row) {
    return fmt::format(
        "the table has no header, as its first line is a row like the others. Name its columns, as "
        "in {}, or have `ftune init` write a recipe that does",
        key);
  }
  return fmt::format(
      "the first line, which starts with {}, has no column that is needed, and may be a row or a "
      "header. If it is a row, name the columns in `column_names`, as in {}. If it is a header, "
      "say which is which, as in `columns: {{prompt: NAME, completion: NAME}}`",
      show(first.cells.front()), key);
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

FirstRecord judge_first_record(std::string_view text, TableStyle style) {
  style.is_quoted = style.separator != '\t' || shows_quoting(text, style);
  Records records = first_records(text, style);
  const auto is_title = [&](const TableRecord& record) {
    return record.cells.size() < style.columns;
  };
  records.erase(records.begin(), std::ranges::find_if_not(records, is_title));
  if (records.size() < 2 || style.columns > most_columns) return {};
  const TableRecord& record = records.front();
  if (record.cells.size() != style.columns) return {};
  std::vector<Column> columns(style.columns);
  const auto add = [&](const TableRecord& one) {
    for (std::size_t i = 0; i < std::min(one.cells.size(), columns.size()); ++i)
      columns[i].add(trim(one.cells[i]));
  };
  for (const TableRecord& below : records) {
    if (below.cells != record.cells) add(below);  // Joined files repeat their header.
  }

  FirstRecord first;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const std::string& cell = first.cells.emplace_back(trim(record.cells[i]));
    if (columns[i].has_label(cell)) first.labels.push_back(cell);
  }
  first.kind = counts_columns(record) ? FirstRecord::Kind::header : kind_of(first.cells, columns);
  add(record);
  first.has_label_column =
      columns.size() > 1 && std::ranges::any_of(columns, &Column::holds_labels);
  first.column_names = names_for(columns);
  return first;
}

MissingHeader::MissingHeader(std::string_view file, const FirstRecord& first)
    : InputError("{}: {}", file, advice_on(first)),
      is_certain_(first.kind == FirstRecord::Kind::row),
      column_names_(first.column_names) {}

}  // namespace ftune
