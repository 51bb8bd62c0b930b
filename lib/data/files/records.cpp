#include "data/files/records.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";

// Among tabs, a text may begin with a quote by chance, and a later row's end with one. What lies
// between the two then has the tabs of whole records.
bool spans_records(std::string_view cell, std::size_t column, TableStyle style) {
  if (style.separator != '\t' || style.columns < 2 || cell.find('\n') == std::string_view::npos ||
      cell.find("\n\t") != std::string_view::npos)
    return false;
  std::size_t place = column;
  for (char last = 0; const char letter : cell) {
    if (letter == '\t') ++place;
    const bool ends_record = std::exchange(last, letter) != '\n' && letter == '\n';
    if (!ends_record) continue;
    if (place != style.columns - 1) return false;
    place = 0;
  }
  return place == column;
}

// Takes a cell that is in quotes from its start to its end, if that comes next.
std::optional<std::string> take_quoted(TextCursor& cursor, TableStyle style) {
  const std::string_view text = cursor.rest.substr(0, most_row_bytes);
  if (!text.starts_with('"')) return std::nullopt;
  std::string cell;
  for (std::size_t i = 1; i < text.size(); ++i) {
    const std::string_view pair = text.substr(i, 2);
    if (text[i] != '"' || pair == "\"\"") {
      cell += text[i] == '\r' ? '\n' : text[i];
      if (pair == "\"\"" || pair == "\r\n") ++i;
      continue;
    }
    const std::size_t end = std::min(text.find_first_not_of(" \x1a", i + 1), text.size());
    if (end < text.size() && !style.ends_cell(text[end])) break;
    cursor.take(end);
    return cell;
  }
  return std::nullopt;
}

std::string take_bare(TextCursor& cursor, TableStyle style) {
  const auto* end = std::ranges::find_if(cursor.rest, [=](char c) { return style.ends_cell(c); });
  return std::string(cursor.take(end - cursor.rest.begin()).substr(0, most_row_bytes));
}

}  // namespace

std::int64_t TableRecord::filled() const {
  return std::ranges::count_if(cells, [](const auto& cell) { return !trim(cell).empty(); });
}

TableRecord take_record(TextCursor& cursor, TableStyle style) {
  if (cursor.rest.starts_with(byte_order_mark)) cursor.take(byte_order_mark.size());
  if (cursor.rest == "\x1a") cursor.take(1);
  TableRecord record{.line = cursor.line, .text = cursor.rest};
  while (true) {
    const TextCursor start = cursor;
    std::optional<std::string> cell = take_quoted(cursor, style);
    const bool is_doubtful = cell && spans_records(*cell, record.cells.size(), style);
    record.has_quoted_cell |= cell && !is_doubtful;
    if (is_doubtful && !style.is_quoted) {
      cursor = start;
      cell.reset();
    }
    // Programs that write tabs seldom quote, so there a quote may just be part of the text.
    record.has_bad_quote |= !cell && cursor.rest.starts_with('"') && style.separator != '\t';
    if (!cell) {
      cell = take_bare(cursor, style);
      record.has_bare_quote |= cell->find('"') != std::string::npos;
    }
    if (record.cells.size() <= most_columns) record.cells.push_back(*std::move(cell));
    if (!cursor.rest.starts_with(style.separator)) break;
    cursor.take(1);
    if (style.has_blanks) cursor.take(cursor.rest.find_first_not_of(' '));
  }
  record.text.remove_suffix(cursor.rest.size());
  cursor.take_line();
  while (!record.cells.empty() && record.cells.back().empty()) record.cells.pop_back();
  return record;
}

std::vector<TableRecord> first_records(std::string_view text, TableStyle style) {
  constexpr std::size_t most_records = 1000;
  constexpr std::size_t enough_bytes = 1 << 20;
  std::vector<TableRecord> records;
  for (TextCursor cursor{text}; !cursor.rest.empty() && records.size() < most_records &&
                                text.size() - cursor.rest.size() < enough_bytes;) {
    TableRecord record = take_record(cursor, style);
    if (record.filled() > 0) records.push_back(std::move(record));
  }
  return records;
}

bool shows_quoting(std::string_view text, TableStyle style) {
  style.is_quoted = true;
  const std::vector<TableRecord> records = first_records(text, style);
  return std::ranges::any_of(records, &TableRecord::has_quoted_cell) &&
         std::ranges::none_of(records, &TableRecord::has_bare_quote);
}

}  // namespace ftune
