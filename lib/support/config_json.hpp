#pragma once

#include "support/files.hpp"
#include "support/json.hpp"

namespace ftune {

// A model's config.json, or another file of settings that Python wrote. Python's bare Infinity
// becomes 3e38, which does as well and which every reader takes, and its NaN becomes null. Throws
// InputError with the line and column of a mistake.
Json read_config_json(const Path& file);

}  // namespace ftune
