// Keeps large data sets tokenized between runs. docs/data.md says where, and for how long.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/load.hpp"
#include "data/notes.hpp"
#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune {

// A hash of all that shapes the data sets, whose rows are in `files`; nothing if they are so small
// that they are quicker made than kept.
std::optional<std::string> cache_key(const Recipe& recipe, const ModelText& model,
                                     const std::vector<Path>& files);

// Logs again what was noted when they were made. A damaged entry counts as none.
std::optional<Datasets> load_cached(const std::string& key);

// Removes old entries to make room. A cache that can't be written only gets a warning.
void store_in_cache(const std::string& key, const Datasets& sets, const Notes& notes);

}  // namespace ftune
