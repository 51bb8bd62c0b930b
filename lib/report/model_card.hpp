#pragma once

#include <string>
#include <string_view>

#include "recipe/recipe.hpp"
#include "report/history.hpp"
#include "report/summary.hpp"

namespace ftune {

// README.md as the Hugging Face Hub reads it. `checks` is the text of verify.json. Users' text is
// only ever in code spans and blocks.
std::string model_card(const Recipe& recipe, const RunSummary& summary, const History& history,
                       std::string_view checks);

}  // namespace ftune
