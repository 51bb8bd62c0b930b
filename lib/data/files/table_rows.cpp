#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "data/files/reader.hpp"
#include "data/json_text.hpp"
#include "data/tally.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::size_t most_columns = 10'000;
constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";

struct Style {
  char separator;
  bool has_blanks = false;  // As in "a, b": a blank after a separator is no part of the cell.

  bool ends_cell(char letter) const {
    return letter == separator || letter == '\n' || letter == '\r';
  }
};

struct Record {
  std::int64_t line;
  std::string_view text;
  std::vector<std::string> cells;  // Without the empty ones at the end.
  bool has_bad_quote = false;

  std::int64_t filled() const {
    return std::ranges::count_if(cells, [](const auto& cell) { return !trim(cell).empty(); });
  }
};

// Takes a cell that is in quotes from its start to its end, if that comes next.
std::optional<std::string> take_quoted(TextCursor& cursor, Style style) {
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

std::string take_bare(TextCursor& cursor, Style style) {
  const auto* end = std::ranges::find_if(cursor.rest, [=](char c) { return style.ends_cell(c); });
  return std::string(cursor.take(end - cursor.rest.begin()).substr(0, most_row_bytes));
}

Record take_record(TextCursor& cursor, Style style) {
  if (cursor.rest.starts_with(byte_order_mark)) cursor.take(byte_order_mark.size());
  if (cursor.rest == "\x1a") cursor.take(1);
  Record record{.line = cursor.line, .text = cursor.rest};
  while (true) {
    std::optional<std::string> cell = take_quoted(cursor, style);
    // Programs that write tabs seldom quote, so there a quote may just be part of the text.
    record.has_bad_quote |= !cell && cursor.rest.starts_with('"') && style.separator != '\t';
    if (!cell) cell = take_bare(cursor, style);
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

struct Header {
  Record record;
  Style style;
  TextCursor after;
};

Json blank_row(const Record& header) {
  Json row = Json::object();
  for (const std::string& name : header.cells) row[std::string(trim(name))] = "";
  return row;
}

// The first record that passes the test, if all above it have fewer cells, as titles do. Without
// that condition, a row of data that happens to spell a column's name could pass for the header.
std::optional<Header> find_header(std::string_view text, char separator,
                                  const HeaderTest& is_header) {
  constexpr int most_titles = 30;
  TextCursor cursor{text};
  std::int64_t widest_title = 0;
  for (int titles = 0; titles <= most_titles && !cursor.rest.empty(); ++titles) {
    Record record = take_record(cursor, {.separator = separator, .has_blanks = true});
    const std::int64_t filled = record.filled();
    if (filled > widest_title && !record.has_bad_quote && is_header(blank_row(record))) {
      const bool has_blanks = record.text.find(std::string{separator, ' '}) != std::string::npos;
      return Header{.record = std::move(record), .style = {separator, has_blanks}, .after = cursor};
    }
    widest_title = std::max(widest_title, filled);
  }
  return std::nullopt;
}

// The separator that gives the most columns wins.
std::optional<Header> choose_header(std::string_view text, char usual,
                                    const HeaderTest& is_header) {
  std::optional<Header> best;
  for (const char separator : {usual, ',', ';', '\t', '|'}) {
    std::optional<Header> header = find_header(text, separator, is_header);
    if (header && (!best || header->record.filled() > best->record.filled())) best = header;
  }
  return best;
}

class Table final : public RowReader {
 public:
  Table(Header header, std::string name)
      : RowReader({}, std::move(name)), header_(std::move(header.record)), style_(header.style) {
    cursor_ = header.after;
    if (header_.cells.size() > most_columns) {
      throw InputError("{}: the table has more than {} columns", place(header_.line), most_columns);
    }
    for (const std::string& cell : header_.cells) {
      const std::string column(trim(cell));
      if (!column.empty() && std::ranges::count(columns_, column) > 0) {
        throw InputError("{}: two columns are called {}; rename one", place(header_.line),
                         show(column));
      }
      columns_.push_back(column);
    }
  }

  std::optional<Row> next() override {
    while (!cursor_.rest.empty()) {
      Record record = take_record(cursor_, style_);
      // Files that were joined with `cat` repeat the header.
      if (record.filled() > 0 && record.cells != header_.cells) return to_row(std::move(record));
    }
    return std::nullopt;
  }

  std::string kind() const override {
    return fmt::format("a table with {} between cells and its header on line {}",
                       show(std::string(1, style_.separator)), header_.line);
  }

 private:
  Row to_row(Record record) const {
    if (record.has_bad_quote) {
      throw InputError(
          "{}: a quote opens a cell here, and none closes it at a cell's end. Close it, and write "
          "each quote inside the cell twice",
          place(record.line));
    }
    Row row{.source = place(record.line), .text = record.text};
    if (record.cells.size() > columns_.size()) {
      row.problem = fmt::format("the row has {}, and the header {}; put quotes around text with {}",
                                count_of(std::ssize(record.cells), "cell"), columns_.size(),
                                show(std::string(1, style_.separator)));
      return row;
    }
    record.cells.resize(columns_.size());
    Json::object_t cells;
    cells.reserve(columns_.size());
    for (std::size_t i = 0; i < columns_.size(); ++i) {
      if (columns_[i].empty()) continue;
      cells.emplace_back(columns_[i],
                         record.cells[i].empty() ? Json() : Json(std::move(record.cells[i])));
    }
    row.value = std::move(cells);
    return row;
  }

  Record header_;
  Style style_;
  std::vector<std::string> columns_;
};

}  // namespace

std::unique_ptr<RowReader> read_table(std::string_view text, std::string name, char usual,
                                      const HeaderTest& is_header, bool is_table) {
  std::optional<Header> header = choose_header(text, usual, is_header);
  // Whoever reads the rows can then say which columns there are, and which are missing.
  for (const std::size_t least_columns : {2, 1}) {
    if (header || !is_table) break;
    header =
        choose_header(text, usual, [=](const Json& row) { return row.size() >= least_columns; });
  }
  if (header) return std::make_unique<Table>(*std::move(header), std::move(name));
  if (is_table)
    throw InputError("{}: the file has no rows, and no header that names columns", name);
  return nullptr;
}

}  // namespace ftune
