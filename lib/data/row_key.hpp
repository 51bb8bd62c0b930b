#pragma once

#include <cstdint>

#include "support/json.hpp"

namespace ftune {

// A hash of what a row holds, before any wording. The names and the order of its columns play no
// part, nor does its id, nor whether a number is written as text.
using RowKey = std::uint64_t;
RowKey key_of_row(const Json& row);

}  // namespace ftune
