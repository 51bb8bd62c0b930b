// xLAM's function-calling rows: a query, the tools on offer, and the calls that answer it.
#pragma once

#include "data/columns.hpp"
#include "support/json.hpp"

namespace ftune {

// The row's two messages. Rewrites its tools in OpenAI's form, with their Python types as JSON
// Schema's. Throws InputError for a row that is malformed.
Json read_xlam(const Columns& row);

}  // namespace ftune
