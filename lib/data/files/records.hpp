// A table's text as records of cells.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/files/reader.hpp"

namespace ftune {

constexpr std::size_t most_columns = 10'000;

struct TableStyle {
  char separator;
  bool has_blanks = false;  // As in "a, b": a blank after a separator is no part of the cell.
  std::size_t columns = 0;  // If that is known.
  bool is_quoted = false;   // Whether its writer is known to put quotes around cells.

  bool ends_cell(char letter) const {
    return letter == separator || letter == '\n' || letter == '\r';
  }
};

struct TableRecord {
  std::int64_t line;
  std::string_view text;
  std::vector<std::string> cells;  // Without the empty ones at the end.
  bool has_bad_quote = false;
  bool has_quoted_cell = false;  // Other than one that could be several records.
  bool has_bare_quote = false;   // In a cell that isn't quoted.

  std::int64_t filled() const;
};

TableRecord take_record(TextCursor& cursor, TableStyle style);

// Those at the start of the text that aren't blank, for a look at the table.
std::vector<TableRecord> first_records(std::string_view text, TableStyle style);

// Whether some of those have cells in quotes, and none has a quote elsewhere.
bool shows_quoting(std::string_view text, TableStyle style);

}  // namespace ftune
