// Prompts to generate from, as the ids that came before a reply in training.
#pragma once

#include <cstdint>
#include <ctime>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/pictures/tokens.hpp"
#include "recipe/recipe.hpp"
#include "support/files.hpp"
#include "support/json.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

struct Turn {
  std::string role;
  std::string content;
};

struct PromptRow {
  std::string source;  // "questions.jsonl:12"
  // The row as one line of JSON; as written, if it was that. It has gained a "prompt" if it had no
  // other column that training would take for one.
  std::string json;
  std::vector<std::int32_t> ids;
  std::string prompt;  // As JSON, and as rewards and environments get it.
  std::vector<Picture> pictures;
};

// Every method throws InputError for a prompt that it can't encode, and none gives empty ids.
class Prompter {
 public:
  // Of `recipe`, it uses the keys that word a prompt, not those that find or pick rows.
  Prompter(const Path& model_folder, const DatasetRecipe& recipe, std::time_t now,
           PictureTokens pictures = {});
  Prompter(Prompter&& other) noexcept;
  Prompter& operator=(Prompter&& other) noexcept;
  ~Prompter();

  const Tokenizer& tokenizer() const;
  bool has_template() const;

  // A user's turn and the generation prompt; without a template, the plain text. Here and in a
  // conversation, what the user says fills the one field of the recipe's prompt pattern.
  std::vector<std::int32_t> encode(std::string_view prompt) const;
  // A conversation and the generation prompt. Needs a template.
  std::vector<std::int32_t> encode(std::span<const Turn> turns) const;
  // The same, where the first turn has these pictures, as a row's `images` column would give them.
  // Only the ids and the pictures are set.
  PromptRow encode(std::span<const Turn> turns, std::span<const Path> images) const;
  // The messages that the first of those encodes, with any system prompt.
  Json messages_for(std::string_view prompt) const;

  // The prompt of each row of a file, in any format that has one, less a conversation's last
  // reply. A row that lacks the pattern's field may give it as its `prompt`.
  std::vector<PromptRow> read(const Path& file) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

// The first of the sources that `data` lists whose settings find prompts in `file`, or else `data`.
DatasetRecipe source_for(const Path& file, const DatasetRecipe& data);

}  // namespace ftune
