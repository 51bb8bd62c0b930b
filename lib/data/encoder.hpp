// From a row's content to ids and targets. Training and generation both come through here, so a
// prompt gets the ids that it had in training.
#pragma once

#include <ctime>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/dialect.hpp"
#include "data/example.hpp"
#include "data/formats.hpp"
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

// What a user should know about a row that is trained on all the same.
enum class Remark {
  reply_without_stop,
  reply_without_end,
  token_across_boundary,
  own_system_prompt,
  reasoning_removed,
  reasoning_unwritten,
  tools_unwritten,
  special_token_in_text,
};

// What it means, for the log.
std::string_view explain(Remark remark);

// A special token among `ids` that a message's content spells out; empty if there is none.
std::string find_spelled_token(const Json& messages, const std::vector<TokenId>& ids,
                               const Tokenizer& tokenizer);

using Remarks = std::map<Remark, std::string>;  // Each with a detail, which may be empty.

struct Encoded {
  Example example;
  Remarks remarks;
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
  std::vector<Span> target_turns(const Chat& chat, const std::vector<std::string>& reasoning,
                                 const RenderedChat& rendered, Remarks& remarks) const;
  Encoding encode_with_start(std::string_view text) const;
  std::vector<TokenRange> marked_replies(const TokenizedText& tokens, std::string_view marker,
                                         Remarks& remarks) const;

  const DatasetRecipe* recipe_;
  const Tokenizer* tokenizer_;
  std::optional<ChatTemplate> template_;
  std::optional<Dialect> dialect_;  // The template's.
  std::vector<TokenId> start_ids_;  // What the tokenizer puts before a text: a BOS, or nothing.
  std::vector<TokenId> stop_ids_;   // The first is the one that ends plain text.
};

}  // namespace ftune
