// From text to rows. Nothing here knows what a row means.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "support/json.hpp"

namespace ftune {

constexpr std::size_t most_row_bytes = 16 << 20;

// A row that is found but perhaps not yet parsed, so that parsing can be spread over threads.
struct Row {
  std::string source;     // "train.jsonl:12"
  std::string_view text;  // As written. Lasts as long as its file.
  Json value;             // Null if `text` is JSON.
  std::string problem;    // Why it is a bad row, if the reader could tell.

  // The row as an object. Throws InputError, without the source.
  Json parse() const;
};

// A place in a text, whichever line ends it has.
struct TextCursor {
  std::string_view rest;
  std::int64_t line = 1;

  std::string_view take(std::size_t size);
  std::string_view take_line();  // Without its end.
  // Also byte-order marks, which files that were joined with `cat` have at the start of each part.
  void skip_blanks();
};

class RowReader {
 public:
  // `name` is what sources call the text, which must outlive the reader.
  RowReader(std::string_view text, std::string name) : cursor_{text}, name_(std::move(name)) {}
  virtual ~RowReader() = default;

  // Throws InputError, with the place, for damage after which no row can be told from the next.
  virtual std::optional<Row> next() = 0;
  // How the text is being read, as in "a JSON array".
  virtual std::string kind() const = 0;

  std::size_t unread_bytes() const { return cursor_.rest.size(); }

 protected:
  std::string place(std::int64_t line) const;

  TextCursor cursor_;
  std::string name_;
};

// JSONL, objects that are spread over lines, an array, or an object that only wraps an array.
std::unique_ptr<RowReader> read_json_rows(std::string_view text, std::string name);

// A row for each line that isn't blank, with the column "text".
std::unique_ptr<RowReader> read_lines(std::string_view text, std::string name);

// Whether a row with these keys would be of use. It tells a table's header from a title above it.
using HeaderTest = std::function<bool(const Json& row)>;

// CSV as in RFC 4180, with commas, semicolons, tabs or bars; `usual` is for a single column. Cells
// are strings, or null if empty. If no header passes the test, it gives nothing unless `is_table`.
std::unique_ptr<RowReader> read_table(std::string_view text, std::string name, char usual,
                                      const HeaderTest& is_header, bool is_table);

// The same for a table that has no header, unless one passes the test or has all these names. It
// gives nothing if the rows don't have a cell for each name, and throws InputError for a header
// with other names.
std::unique_ptr<RowReader> read_named_table(std::string_view text, std::string name, char usual,
                                            const HeaderTest& is_header,
                                            std::span<const std::string> column_names);

}  // namespace ftune
