#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include "support/files.hpp"

namespace ftune {

// Keeps the order of keys, on which chat templates and PEFT's patterns depend.
using Json = nlohmann::ordered_json;

// Throws InputError with the line and column of a mistake.
Json read_json(const Path& path);

// Indented, and written whole or not at all.
void write_json(const Path& path, const Json& value);

// What the parser found wrong, without its error number and its own idea of the place.
std::string describe(const nlohmann::detail::exception& error);

}  // namespace ftune
