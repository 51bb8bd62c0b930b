// Conversations as text, such that each reply follows what the model is given when it generates.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "data/dialect.hpp"
#include "data/pictures/tokens.hpp"
#include "data/pieces.hpp"
#include "text/chat_template.hpp"
#include "text/span.hpp"

namespace ftune {

// A generation prompt, and the reply that the model is to give to it.
struct Passage {
  std::string text;
  std::size_t prompt_size = 0;  // 0 if no reply was due, so that there is no prompt.
  Span reply;                   // Empty if the template leaves it out.
  std::vector<Span> masked;     // What of the reply is context.
  bool is_as_finished = true;   // Whether `text` is the template's for the finished conversation.
};

struct WrittenPrompt {
  std::string text;
  std::vector<Piece> pieces;
  Places places;
};

// Messages are those of `read_messages`. Methods throw InputError for what the template refuses,
// and may be called from several threads at once.
class ChatWriter {
 public:
  // `stops` are the stop tokens as text spells them.
  ChatWriter(ChatTemplate chat_template, std::vector<std::string> stops,
             PictureTokens pictures = {});

  const ChatTemplate& chat_template() const { return template_; }
  const PictureTokens& pictures() const { return pictures_; }
  const std::optional<ThinkingSwitch>& thinking_switch() const {
    return dialect_.thinking_switch();
  }

  // Turns thinking on for a reply that has reasoning and off for one that has none, unless the
  // conversation's arguments have decided. Returns whether it is on.
  bool match_thinking(Conversation& conversation, const Json& reply) const;

  std::string finished(const Conversation& conversation) const;
  // A reply that ends the conversation is left open, for the model to continue.
  WrittenPrompt prompt(Conversation conversation) const;
  // For a conversation that ends with the reply. The second pays no heed to its masks.
  Passage passage(const Conversation& conversation) const;
  Passage unmasked_passage(const Conversation& conversation) const;

  // The size of the stop token that `turn` ends with, or 0.
  std::size_t closing_stop_size(std::string_view turn) const;

 private:
  Conversation adapted(Conversation conversation) const;
  std::string render(const Conversation& conversation, bool add_generation_prompt) const;
  RenderedReply render_last_reply(const Conversation& conversation) const;
  std::size_t count_stops(std::string_view text) const;
  RenderedReply render_turn(const Conversation& conversation, bool& is_as_finished) const;
  void place_masks(const Conversation& conversation, Passage& passage) const;

  ChatTemplate template_;
  Dialect dialect_;
  std::vector<std::string> stops_;
  PictureTokens pictures_;
};

}  // namespace ftune
