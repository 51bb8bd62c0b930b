// From a recipe's `path` or `sources` to files. Functions throw InputError if it gives none.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/files/row_file.hpp"
#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune {

struct DataFile {
  Path path;
  std::string name;  // What its rows' sources call it. No other file of the data set has it.
};

// Files that are read with the same settings.
struct DataSource {
  DatasetRecipe recipe;  // Without wording that is empty.
  std::string key;       // "dataset", or "dataset.sources[1]"
  std::vector<DataFile> files;
};

// Fetches files that are on the Hub. With a `section`, the recipe's key for the data set, it logs
// which files a folder or a repository gave.
std::vector<DataSource> find_sources(const DatasetRecipe& data, std::string_view section = {});

// The first file of one source, for a look at its rows.
DataFile first_file(const DatasetRecipe& source);

RowFile open_rows(const DataFile& file, const DatasetRecipe& source, HeaderTest is_header);

}  // namespace ftune
