// YAML text to a Value, with aliases, merge keys and variables expanded. Mistakes throw InputError.
#pragma once

#include <string>
#include <string_view>

#include "recipe/value.hpp"
#include "support/files.hpp"

namespace ftune::recipe {

Value read_yaml(const Path& file, Origin origin = Origin::user);

// A list, a map or a quoted string that the command line gives as the value of `key`.
Value parse_override(std::string_view key, std::string text);

// An unquoted scalar, taken letter for letter but for its variables.
Value plain_scalar(std::string_view text, std::string_view place, Origin origin = Origin::user);

}  // namespace ftune::recipe
