// The migration from version 1 of the checkpoint format. Only run.json differs.
#pragma once

#include "support/json.hpp"

namespace ftune {

// The checkpoint's run.json as version 2 has it, with a null `position`.
Json record_from_format_1(const Path& checkpoint);

}  // namespace ftune
