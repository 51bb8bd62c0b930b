// Numbers, booleans and text, from and to their spelling in a recipe.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ftune::recipe {

// 12, +12 or 1_000.
std::optional<std::int64_t> parse_integer(std::string_view text);
// Those, and 0.5, .5 or 2e-5; never an infinity or a NaN.
std::optional<double> parse_real(std::string_view text);
// true, yes or on, and their opposites, in any case.
std::optional<bool> parse_boolean(std::string_view text);

// Reads back exactly, and has the decimal point that YAML 1.1 readers need: 2.0e-05.
std::string format_real(double number);
// In double quotes, as both JSON and YAML read it.
std::string quote(std::string_view text);

}  // namespace ftune::recipe
