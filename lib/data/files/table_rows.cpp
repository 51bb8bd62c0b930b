#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "data/files/headerless.hpp"
#include "data/files/reader.hpp"
#include "data/files/records.hpp"
#include "data/json_text.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

struct Header {
  TableRecord record;
  TableStyle style;
  TextCursor after;
};

Json blank_row(const TableRecord& header) {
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
    TableRecord record = take_record(cursor, {.separator = separator, .has_blanks = true});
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
    style_.columns = columns_.size();
    style_.is_quoted = style_.separator != '\t' || shows_quoting(cursor_.rest, style_);
  }

  std::optional<Row> next() override {
    while (!cursor_.rest.empty()) {
      TableRecord record = take_record(cursor_, style_);
      // Files that were joined with `cat` repeat the header.
      if (record.filled() > 0 && record.cells != header_.cells) return to_row(std::move(record));
    }
    return std::nullopt;
  }

  std::string kind() const override {
    return fmt::format(
        "a table with {} between cells and {}", show(std::string(1, style_.separator)),
        has_header() ? fmt::format("its header on line {}", header_.line) : "no header");
  }

 private:
  bool has_header() const { return header_.line > 0; }

  Row to_row(TableRecord record) const {
    if (record.has_bad_quote) {
      throw InputError(
          "{}: a quote opens a cell here, and none closes it at a cell's end. Close it, and write "
          "each quote inside the cell twice",
          place(record.line));
    }
    Row row{.source = place(record.line), .text = record.text};
    if (record.cells.size() > columns_.size()) {
      row.problem = fmt::format("the row has {}, and {} {}; put quotes around text with {}",
                                count_of(std::ssize(record.cells), "cell"),
                                has_header() ? "the header" : "column_names", columns_.size(),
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

  TableRecord header_;
  TableStyle style_;
  std::vector<std::string> columns_;
};

// With `column_names`, a header that has other names would be read as a row.
void refuse_other_header(const FirstRecord& first, const std::string& file,
                         std::span<const std::string> column_names) {
  const auto is_name = [&](const std::string& cell) {
    return std::ranges::any_of(column_names, [&](const std::string& column) {
      return lower_case(column) == lower_case(cell);
    });
  };
  if (first.kind == FirstRecord::Kind::row ||
      (first.kind == FirstRecord::Kind::unclear && std::ranges::none_of(first.cells, is_name)))
    return;
  throw InputError(
      "{}: column_names is for a table with no header, but the line that starts with {} looks like "
      "one. If it is, remove it, or name its columns in `columns`. If it is a row, put a header "
      "above it with the names {}",
      file, show(first.cells.front()), fmt::join(column_names, ", "));
}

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

std::unique_ptr<RowReader> read_named_table(std::string_view text, std::string name, char usual,
                                            const HeaderTest& is_header,
                                            std::span<const std::string> column_names) {
  const auto has_all_names = [&](Json row) {
    return std::ranges::all_of(column_names, [&](const std::string& column) {
      return find_loosely(row, column) != nullptr;
    });
  };
  // Other files are read with the settings of one that needed names.
  std::optional<Header> header = choose_header(
      text, usual, [&](const Json& row) { return has_all_names(row) || is_header(row); });
  if (!header) {
    const std::optional<TableStyle> style = find_style(text, usual, column_names.size());
    if (!style) return nullptr;
    refuse_other_header(judge_first_record(text, *style), name, column_names);
    header = Header{.record = {.line = 0, .cells = {column_names.begin(), column_names.end()}},
                    .style = *style,
                    .after = {text}};
  }
  return std::make_unique<Table>(*std::move(header), std::move(name));
}

}  // namespace ftune
