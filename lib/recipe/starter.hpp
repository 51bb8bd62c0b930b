// The recipe that `ftune init` prints: settings that suit the data, each with its reason.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"

namespace ftune {

class Starter {
 public:
  // `overrides` are the user's, and win over every choice. Without `data`, the recipe has a
  // placeholder, and is only to be printed.
  Starter(std::string model, std::optional<std::string> data,
          std::span<const std::string> overrides);

  // Does nothing if the overrides speak of that key. A later choice replaces an earlier one.
  void choose(const std::string& key, std::string value, std::string reason = {});
  bool is_left_open(std::string_view key) const;

  // Room for prompts of up to `length` tokens and their completions, within any
  // model.max_seq_length that the overrides give. The objective must read prompts.
  void choose_prompt_length(std::int64_t length, std::string reason = {});
  void choose_lora();
  // Chooses lengths, batches, epochs and validation for examples of these lengths, in tokens. They
  // were cut at `limit`, the most that the model takes.
  void suit(std::vector<std::int64_t> lengths, std::int64_t limit);

  // Throws InputError for a mistake in the arguments.
  Recipe recipe() const;
  // YAML that loads as `recipe()`. `remark` joins the comment on top.
  std::string text(std::string_view remark) const;

 private:
  struct Choice {
    std::string key;
    std::string value;
    std::string reason;  // If empty, the key's help stands in.
  };

  const Choice* find(std::string_view key) const;

  std::string model_;
  std::optional<std::string> data_;
  std::vector<std::string> overrides_;
  std::vector<Choice> choices_;
};

}  // namespace ftune
