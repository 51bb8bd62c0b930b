#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "data/dataset.hpp"
#include "data/load.hpp"
#include "recipe/recipe.hpp"
#include "rewards/derived_columns.hpp"
#include "text/tokenizer.hpp"
#include "tools/tool_chat.hpp"
#include "tools/toolbox.hpp"

namespace ftune {

// All that makes a model's completions episodes: its tools, how its template words them, and the
// limits. docs/tools.md has the rules.
class Agent {
 public:
  // The recipe has tools or an environment, which start now. Throws InputError.
  Agent(const Recipe& recipe, const ModelText& model);
  // Its chats hold the address of its tokenizer.
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;

  const GrpoRecipe& recipe() const { return recipe_; }
  const tools::Toolbox& toolbox() const { return toolbox_; }
  const tools::ToolChat& chat(bool for_validation = false) const {
    return for_validation && validation_chat_ ? *validation_chat_ : chat_;
  }

  // Only an environment reads them. A typed prompt has no columns to derive them from.
  Json with_derived_columns(const Json& row) const {
    return toolbox_.has_environment() ? derived_columns_.added_where_possible(row) : row;
  }

  // A row's prompt, as Dataset::row gives it, with its tools.
  Conversation conversation_of(const Json& row) const;

  // Checks the rows, and raises `longest_prompt` to what they take with their tools' schemas and
  // with the most that an environment may add. Throws InputError.
  void measure(const Dataset& prompts, bool for_validation);
  std::int64_t longest_prompt() const { return longest_prompt_; }

 private:
  GrpoRecipe recipe_;
  Tokenizer tokenizer_;
  tools::ToolChat chat_;
  std::optional<tools::ToolChat> validation_chat_;
  rewards::DerivedColumns derived_columns_;
  tools::Toolbox toolbox_;
  std::int64_t longest_prompt_ = 0;
};

}  // namespace ftune
