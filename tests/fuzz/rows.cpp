// The input is a data file. It is read as JSON, as a table and as lines, down to each row's
// content.
#include "data/files/reader.hpp"
#include "data/formats.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace ftune {
namespace {

void read_all(RowReader& reader, const DatasetRecipe& recipe) {
  while (const std::optional<Row> row = reader.next()) {
    try {
      const Layout layout = detect_layout(row->parse(), recipe);
      for (const Json& part : unnest(row->parse(), layout)) {
        read_content(part, layout, row->text.size() % 2 == 0);
      }
    } catch (const InputError&) {
    }
  }
}

}  // namespace

void fuzz(std::string_view input) {
  const DatasetRecipe recipe;
  const auto is_header = [&](const Json& row) { return has_layout(row, recipe); };
  if (input.starts_with('{') || input.starts_with('[')) {
    read_all(*read_json_rows(input, "input"), recipe);
  } else {
    read_all(*read_lines(input, "input"), recipe);
    read_all(*read_table(input, "input", ',', is_header, true), recipe);
  }
}

}  // namespace ftune
