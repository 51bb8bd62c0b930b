// Tables whose first line is a row like the others. Functions go by the start of the text.
#pragma once

#include <cstddef>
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

// Names that suit the columns, such as label and text. Empty if the first record may be a header.
std::vector<std::string> name_columns(std::string_view text, TableStyle style);

class MissingHeader : public InputError {
 public:
  MissingHeader(std::string_view file, std::vector<std::string> names);

  const std::vector<std::string>& column_names() const { return column_names_; }

 private:
  std::vector<std::string> column_names_;
};

}  // namespace ftune
