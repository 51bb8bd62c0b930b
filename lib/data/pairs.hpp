// Preference rows: a prompt with a chosen and a rejected reply, or with one reply and its label.
// Each reply is read with its prompt as a row of its own, such as SFT reads.
#pragma once

#include <string_view>
#include <vector>

#include "data/layout.hpp"
#include "recipe/objectives/declaration.hpp"
#include "support/json.hpp"

namespace ftune {

struct JudgedReply {
  Json row;
  RowLayout layout;
  std::string_view verdict;  // One of those in data/replies.hpp.
};

inline bool is_judged(RowKind kind) { return kind == RowKind::pairs || kind == RowKind::labelled; }

// Whether `row` has the columns that rows of this kind, pairs or labelled, are known by.
bool has_verdict(Json row, const DatasetRecipe& recipe, RowKind kind);

// Less the columns that only `judged_replies` reads.
DatasetRecipe without_verdict_columns(DatasetRecipe recipe);

// The better reply and the worse one, or a labelled row's only one. As in TRL, a pair without a
// prompt takes what its two replies begin with. Throws InputError for a row that doesn't fit.
std::vector<JudgedReply> judged_replies(Json row, const DatasetRecipe& recipe, RowKind kind,
                                        bool has_template);

}  // namespace ftune
