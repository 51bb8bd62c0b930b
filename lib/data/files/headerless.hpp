// Tables whose first line is a row like the others. Functions go by the start of the text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/files/records.hpp"
#include "support/error.hpp"

namespace ftune {

// One that gives most records this many cells, if any does. `usual` is the separator to prefer.
std::optional<TableStyle> find_style(std::string_view text, char usual, std::size_t columns);

// The same for as many as they have. Its separator is `usual` if that is one cell.
TableStyle find_style(std::string_view text, char usual);

// What the records below it show of a table's first.
struct FirstRecord {
  enum class Kind : std::uint8_t { header, row, unclear };

  Kind kind = Kind::unclear;
  std::vector<std::string> cells;
  std::vector<std::string> labels;  // Those of them that their own columns have over and over.
  bool has_label_column = false;
  // Names that suit the columns, such as label and text. Empty if there is nothing to go by.
  std::vector<std::string> column_names;
};
FirstRecord judge_first_record(std::string_view text, TableStyle style);

// For a first record that is a row, or may be one.
class MissingHeader : public InputError {
 public:
  MissingHeader(std::string_view file, const FirstRecord& first);

  bool is_certain() const { return is_certain_; }
  const std::vector<std::string>& column_names() const { return column_names_; }

 private:
  bool is_certain_;
  std::vector<std::string> column_names_;
};

}  // namespace ftune
