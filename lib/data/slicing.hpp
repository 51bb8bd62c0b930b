// Which rows of a source's files the slice in its `split` takes.
#pragma once

#include <optional>
#include <vector>

#include "data/sources.hpp"

namespace ftune {

struct SlicedFile {
  DataFile file;
  std::optional<std::vector<bool>> is_taken;  // For each row, unless the split is whole.
};

// The files that have such rows. Throws InputError if a slice takes none.
std::vector<SlicedFile> slice_files(const DataSource& source, const HeaderTest& is_header);

// It gives only those rows, in the file's order.
RowFile open_slice(const SlicedFile& sliced, const DatasetRecipe& source, HeaderTest is_header);

}  // namespace ftune
