// From a row's content to ids and targets. Training and generation both come through here, so a
// prompt gets the ids that it had in training.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <string_view>
#include <vector>

#include "data/chat_encoder.hpp"
#include "data/encoded.hpp"
#include "data/formats.hpp"
#include "data/pictures/rows.hpp"
#include "data/pictures/tokens.hpp"
#include "data/targets.hpp"
#include "recipe/recipe.hpp"
#include "text/chat_template.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

// What templates take for the present, so that all runs of one day get the same examples.
constexpr std::time_t start_of_day(std::time_t now) { return now - now % (std::time_t{24} * 3600); }

// The template that `recipe` asks for; nothing for `none`, or if the model has none of its own.
std::optional<ChatTemplate> choose_template(const DatasetRecipe& recipe, const Path& model_folder,
                                            const Tokenizer& tokenizer, std::time_t now);

// The recipe and the tokenizer must outlive it. It may be used from several threads at once.
class Encoder {
 public:
  Encoder(const DatasetRecipe& recipe, const Tokenizer& tokenizer,
          std::optional<ChatTemplate> chat_template, std::vector<TokenId> stop_ids = {},
          PictureTokens pictures = {});

  // Null if there is no template.
  const ChatWriter* writer() const { return chats_ ? &chats_->writer() : nullptr; }

  // `pictures` must have been placed in the content.
  EncodedRow encode(Content content, std::int64_t max_length,
                    const RowPictures& pictures = {}) const;
  // Never gives empty ids.
  EncodedPrompt encode_prompt(Content prompt, const RowPictures& pictures = {}) const;

 private:
  const ChatEncoder& chats() const;
  EncodedRow encode_plain(const PlainText& plain) const;
  TokenizedText with_start(const PlainText& plain) const;
  std::vector<TokenRange> marked_replies(const TokenizedText& tokens, std::string_view marker,
                                         Remarks& remarks) const;

  const DatasetRecipe* recipe_;
  const Tokenizer* tokenizer_;
  std::vector<TokenId> start_ids_;  // What the tokenizer puts before a text: a BOS, or nothing.
  std::vector<TokenId> stop_ids_;   // The first is the one that ends plain text.
  std::optional<ChatEncoder> chats_;
};

}  // namespace ftune
