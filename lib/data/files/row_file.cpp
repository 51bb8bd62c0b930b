#include "data/files/row_file.hpp"

#include <algorithm>
#include <utility>

#include "data/files/headerless.hpp"
#include "data/files/text_file.hpp"
#include "hub/splits.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// Stricter than a bracket, with which prose may start too.
bool starts_like_json(std::string_view text) {
  TextCursor cursor{text};
  for (const std::string_view mark : {"[", "{"}) {
    cursor.skip_blanks();
    if (cursor.rest.starts_with(mark)) {
      cursor.take(1);
    } else if (mark == "{") {
      return false;
    }
  }
  cursor.skip_blanks();
  return cursor.rest.starts_with('"');
}

// Spreadsheets save tables as .txt too, but there only tabs and labels tell them from plain text.
void require_header(std::string_view text, const std::string& name, FileKind kind, char usual) {
  const TableStyle style = find_style(text, usual);
  const FirstRecord first = judge_first_record(text, style);
  if (first.kind == FirstRecord::Kind::header || first.column_names.empty()) return;
  // Then reading says which columns are missing, and names both ways to mend that.
  const auto is_word = [](const std::string& cell) { return cell.find(' ') == std::string::npos; };
  if (first.kind == FirstRecord::Kind::unclear && !first.has_label_column &&
      std::ranges::all_of(first.cells, is_word))
    return;
  const bool is_table = kind == FileKind::text
                            ? style.separator == '\t' && first.has_label_column
                            : kind == FileKind::csv || kind == FileKind::tsv || style.columns > 1;
  if (is_table) throw MissingHeader(name, first);
}

// A first row's label may happen to be a column's name, such as "text".
Json without_labels(Json row, std::string_view text, char usual) {
  const FirstRecord first = judge_first_record(text, find_style(text, usual));
  if (first.kind != FirstRecord::Kind::row) return row;
  for (const std::string& label : first.labels) row.erase(label);
  return row;
}

std::unique_ptr<RowReader> choose_reader(std::string_view text, const Path& path,
                                         const std::string& name, const TableHints& hints) {
  const FileKind kind = kind_by_name(path.string());
  if (kind == FileKind::json || kind == FileKind::parquet || starts_like_json(text))
    return read_json_rows(text, name);
  const char usual = kind == FileKind::csv ? ',' : '\t';
  const bool is_table = kind == FileKind::csv || kind == FileKind::tsv;
  const HeaderTest is_header = [&](const Json& row) {
    return (is_table || row.size() > 1) && hints.is_header(row) &&
           hints.is_header(without_labels(row, text, usual));
  };
  const bool is_prose =
      kind == FileKind::text && TextCursor{text}.take_line().find('\t') == std::string_view::npos;
  if (const auto& names = hints.column_names; !names.empty() && !trim(text).empty()) {
    if (auto table = read_named_table(text, name, usual, is_header, names)) return table;
    if (is_prose) return read_lines(text, name);
    throw InputError("{}: column_names has {}, but most rows have {}. Give each column one name",
                     name, count_of(std::ssize(names), "name"),
                     count_of(static_cast<std::int64_t>(find_style(text, usual).columns), "cell"));
  }
  if (is_prose) return read_lines(text, name);
  if (auto table = read_table(text, name, usual, is_header, false)) return table;
  if (kind != FileKind::text || !hints.wants_lines) require_header(text, name, kind, usual);
  if (is_table) return read_table(text, name, usual, is_header, true);
  if (kind == FileKind::text) return read_lines(text, name);
  throw InputError(
      "{}: this is neither JSON nor a table with known columns. End its name in .csv if it is a "
      "table, or in .txt if it is plain text",
      path.string());
}

}  // namespace

RowFile::RowFile(Path path, std::string name, TableHints hints)
    : path_(std::move(path)),
      name_(std::move(name)),
      hints_(std::move(hints)),
      file_(open_text(path_, hints_.binary_columns)) {
  rewind();
}

std::optional<Row> RowFile::next() {
  if (!is_kept_) return reader_->next();
  while (rows_read_ < is_kept_->size()) {
    std::optional<Row> row = reader_->next();
    if ((*is_kept_)[rows_read_++]) return row;
  }
  return std::nullopt;
}

void RowFile::rewind() {
  reader_ = choose_reader(file_.bytes(), path_, name_, hints_);
  released_ = rows_read_ = 0;
}

double RowFile::share_read() const {
  return static_cast<double>(bytes_read()) / static_cast<double>(file_.bytes().size());
}

void RowFile::release() {
  file_.release(file_.bytes().substr(released_, bytes_read() - released_));
  released_ = bytes_read();
}

}  // namespace ftune
