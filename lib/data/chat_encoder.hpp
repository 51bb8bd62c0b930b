// From a chat to examples. Each reply follows the very ids that generation would be given, and
// replies share an example wherever that allows it. No text of the chat is lost without a word.
#pragma once

#include <cstdint>
#include <vector>

#include "data/chat_writer.hpp"
#include "data/encoded.hpp"
#include "data/formats.hpp"
#include "data/pieces.hpp"
#include "data/targets.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

// The recipe and the tokenizer must outlive it. Methods throw InputError for a chat that can't be
// written, and may be called from several threads at once.
class ChatEncoder {
 public:
  ChatEncoder(const DatasetRecipe& recipe, const Tokenizer& tokenizer, ChatTemplate chat_template,
              std::vector<TokenId> stop_ids, PictureTokens pictures);

  const ChatWriter& writer() const { return writer_; }

  // Spares the work on replies that lie far beyond `max_length` tokens.
  EncodedRow encode(Chat chat, std::int64_t max_length) const;
  // A reply that ends the chat is one to continue.
  EncodedPrompt encode_prompt(Chat chat) const;

 private:
  class Drafts;

  void add_system_prompt(Chat& chat, Remarks& remarks) const;
  std::vector<std::size_t> target_replies(const Chat& chat, std::int64_t max_length) const;
  void account_for(const Piece& unwritten, const Json& messages, Remarks& remarks) const;

  const DatasetRecipe* recipe_;
  const Tokenizer* tokenizer_;
  std::vector<TokenId> stop_ids_;
  ChatWriter writer_;
};

}  // namespace ftune
