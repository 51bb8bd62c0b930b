// Rows that hold ids. Functions throw InputError for a row that doesn't fit.
#pragma once

#include <vector>

#include "data/columns.hpp"
#include "support/example.hpp"
#include "support/json.hpp"

namespace ftune {

// The rows that were packed into `row`, by its `seq_lengths` or `position_ids`; or only itself.
std::vector<Json> unpack_tokens(Json row, const ColumnNames& names);

// A token is a target if `labels` and every mask agree that it is.
Example read_tokens(const Columns& row);

}  // namespace ftune
