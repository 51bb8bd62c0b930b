#include "data/files/row_file.hpp"

#include <utility>

#include "data/files/text_file.hpp"
#include "hub/splits.hpp"
#include "support/error.hpp"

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

std::unique_ptr<RowReader> choose_reader(std::string_view text, const Path& path,
                                         const std::string& name, const HeaderTest& is_header) {
  const FileKind kind = kind_by_name(path.string());
  if (kind == FileKind::json || kind == FileKind::parquet || starts_like_json(text))
    return read_json_rows(text, name);
  if (kind == FileKind::csv || kind == FileKind::tsv) {
    return read_table(text, name, kind == FileKind::csv ? ',' : '\t', is_header, true);
  }
  // Spreadsheets save tables as .txt too.
  const auto is_wide_header = [&](const Json& row) { return row.size() > 1 && is_header(row); };
  const std::string_view first_line = TextCursor{text}.take_line();
  if (kind != FileKind::text || first_line.find('\t') != std::string_view::npos) {
    if (auto table = read_table(text, name, '\t', is_wide_header, false)) return table;
  }
  if (kind == FileKind::text) return read_lines(text, name);
  throw InputError(
      "{}: this is neither JSON nor a table with known columns. End its name in .csv if it is a "
      "table, or in .txt if it is plain text",
      path.string());
}

}  // namespace

RowFile::RowFile(Path path, std::string name, HeaderTest is_header)
    : path_(std::move(path)),
      name_(std::move(name)),
      is_header_(std::move(is_header)),
      file_(open_text(path_)) {
  rewind();
}

void RowFile::rewind() {
  reader_ = choose_reader(file_.bytes(), path_, name_, is_header_);
  released_ = 0;
}

double RowFile::share_read() const {
  return static_cast<double>(bytes_read()) / static_cast<double>(file_.bytes().size());
}

void RowFile::release() {
  file_.release(file_.bytes().substr(released_, bytes_read() - released_));
  released_ = bytes_read();
}

}  // namespace ftune
