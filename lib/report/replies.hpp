// What a report shows of val_replies.jsonl.
#pragma once

#include <cstdint>

#include "support/files.hpp"
#include "support/json.hpp"

namespace ftune {

// For the first validation, the best and the last: `steps`, a few `rows` with the reply of each,
// and for a classifier its `confusion` tables. Null if there are no replies.
Json describe_replies(const Path& file, std::int64_t best_step);

}  // namespace ftune
