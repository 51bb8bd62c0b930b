// What `ftune init` finds out about rows that no recipe describes yet.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/dataset.hpp"
#include "recipe/objectives/declaration.hpp"

namespace ftune {

// Each `data` is one source. Rows that can't be read are left for loading to report.

// For a table that has no header; else empty.
std::vector<std::string> suggest_column_names(const DatasetRecipe& data);

// Pairs or labelled rows, if they judge their replies; else examples.
RowKind kind_of_rows(const DatasetRecipe& data);

// Whether any of the first rows has one.
bool has_pictures(const DatasetRecipe& data);

// The one column of the first row that gives a picture under another name than `images`; else
// empty.
std::string suggest_picture_column(const DatasetRecipe& data);

struct Classification {
  std::string label;                // The column to learn,
  std::vector<std::string> inputs;  // and those to learn it from.
  std::vector<std::string> unused;  // Other columns of labels.
  std::vector<std::string> classes;
  bool is_of_pictures = false;  // Then they are the first input.
};

// For rows that can't be trained on as they are, and in which one column stands out as a label.
std::optional<Classification> find_classification(const DatasetRecipe& data);

// Whether the targets are a few short replies, over and over.
bool has_few_replies(const Dataset& examples);

}  // namespace ftune
