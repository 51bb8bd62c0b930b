#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "support/json.hpp"

namespace ftune {

// What ftune calls a column -> what the rows do, where the two differ.
using ColumnNames = std::map<std::string, std::string>;

// A row's values, under the names that ftune has for its columns. Letter case doesn't matter.
// Methods throw InputError for a value that is missing or of the wrong type.
class Columns {
 public:
  // Both must outlive it.
  Columns(Json& row, const ColumnNames& names) : row_(&row), names_(&names) {}

  // The row's own name for the column.
  std::string key(const std::string& column) const;
  bool is_renamed(const std::string& column) const { return names_->contains(column); }
  bool has(const std::string& column) const;  // And it is not null.

  Json& operator[](const std::string& column) const;
  // The same for a list, which a table's cell holds as JSON in a string.
  Json& list(const std::string& column) const;
  // These leave the value spent.
  std::string take_text(const std::string& column) const;
  std::string take_text_if_any(const std::string& column) const;

  // `pattern` with each {name} replaced by the value under the row's own key `name`.
  std::string fill(std::string_view pattern) const;

  // As in `"question", "answer"`.
  std::string list_keys() const;

 private:
  Json& at_key(const std::string& key) const;

  Json* row_;
  const ColumnNames* names_;
};

// The names in braces, in a pattern where {{ and }} stand for braces. Throws InputError if there is
// none, or if a brace is alone.
std::vector<std::string> keys_in_pattern(std::string_view pattern);
// The same in lower case, each once.
std::set<std::string> fields_of(std::string_view pattern);
// `pattern`, with `key` between all its braces.
std::string with_field(std::string_view pattern, std::string_view key);

}  // namespace ftune
