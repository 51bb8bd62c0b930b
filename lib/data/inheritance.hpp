// The wording that a data set takes over from the trained result that it is used with.
#pragma once

#include <optional>
#include <string>

#include "data/load.hpp"
#include "recipe/recipe.hpp"
#include "recipe/result_settings.hpp"

namespace ftune {

struct Inheritance {
  std::optional<ResultSettings> settings;
  // The model's own, where that isn't the one beside its tokenizer, as it stands there.
  std::optional<std::string> chat_template;
};

// As `load_datasets`, after filling in those keys of `recipe`'s data sets that it leaves unset and
// that their rows have a place for.
Datasets load_inheriting(Recipe& recipe, const ModelText& model, const Inheritance& inheritance);

}  // namespace ftune
