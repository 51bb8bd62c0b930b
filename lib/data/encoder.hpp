// From a row's content to ids and targets. Training and generation both come through here, so a
// prompt gets the ids that it had in training.
#pragma once

#include <ctime>
#include <optional>
#include <set>
#include <vector>

#include "data/example.hpp"
#include "data/formats.hpp"
#include "data/targets.hpp"
#include "recipe/recipe.hpp"
#include "text/chat_template.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

// The template that `recipe` asks for; nothing for `none`, or if the model has none of its own.
std::optional<ChatTemplate> choose_template(const DatasetRecipe& recipe, const Path& model_folder,
                                            const Tokenizer& tokenizer, std::time_t now);

// What a user should know about a row that is trained on all the same.
enum class Remark {
  reply_without_stop,
  reply_without_end,
  token_across_boundary,
  own_system_prompt,
};

struct Encoded {
  Example example;
  std::set<Remark> remarks;
};

// The recipe and the tokenizer must outlive it. It may be used from several threads at once.
class Encoder {
 public:
  Encoder(const DatasetRecipe& recipe, const Tokenizer& tokenizer,
          std::optional<ChatTemplate> chat_template, std::vector<TokenId> stop_ids = {});

  const std::optional<ChatTemplate>& chat_template() const { return template_; }

  Encoded encode(const PlainText& plain) const;
  Encoded encode(Chat chat) const;

  std::vector<TokenId> encode_prompt(const PlainText& plain) const;
  std::vector<TokenId> encode_prompt(Chat chat) const;

 private:
  const ChatTemplate& required_template() const;
  bool add_system_prompt(Chat& chat) const;
  Encoding encode_with_start(std::string_view text) const;
  std::vector<TokenRange> marked_replies(const TokenizedText& tokens, std::string_view marker,
                                         std::set<Remark>& remarks) const;

  const DatasetRecipe* recipe_;
  const Tokenizer* tokenizer_;
  std::optional<ChatTemplate> template_;
  std::vector<TokenId> start_ids_;  // What the tokenizer puts before a text: a BOS, or nothing.
  std::vector<TokenId> stop_ids_;   // The first is the one that ends plain text.
};

}  // namespace ftune
