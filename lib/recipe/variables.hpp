// What a recipe's text takes from the environment: `${NAME}`, `${NAME:-default}` and `~/`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"

namespace ftune::recipe {

// `text` with its variables replaced from the environment, and `$${` by `${`. Throws InputError,
// which starts with `place`, for a variable that is misspelt or not set.
std::string expand_variables(std::string_view text, std::string_view place);

// The text that expands to `text`.
std::string escape_variables(std::string_view text);

// The reverse of that. It reads no variable: `${NAME}` stays as it is.
std::string unescape_variables(std::string_view text);

// The names of the variables in `text`, those within defaults included.
std::vector<std::string> variables_in(std::string_view text);

// `path` with the home folder in place of a leading `~/`, which no shell has expanded in a recipe
// or in --key=~/path.
Path expand_home(const std::string& path);

}  // namespace ftune::recipe
