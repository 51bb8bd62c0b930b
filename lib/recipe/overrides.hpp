#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "recipe/value.hpp"

namespace ftune::recipe {

struct Override {
  std::string name;                  // Dotted.
  std::optional<std::string> value;  // Empty for a bare `--flag`.
};

// Reads `--a.b=v`, `--a.b v` and `--flag`. Throws InputError for a stray word.
std::vector<Override> read_overrides(std::span<const std::string> words);

// Writes them into the recipe's tree; later ones win. Throws InputError for an unknown key or a
// missing value.
void apply_overrides(Value& root, std::span<const Override> overrides);

}  // namespace ftune::recipe
