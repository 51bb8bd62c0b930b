#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/chat_writer.hpp"
#include "text/tokenizer.hpp"
#include "tools/call_syntax.hpp"

namespace ftune::tools {

// Ids that the model is given, up to where it is to reply.
struct Context {
  std::vector<TokenId> ids;
  const ThoughtTags* thought = nullptr;  // That they leave open.
};

// A conversation with tools, in the terms of one chat template. Text that comes from a tool or an
// environment never becomes a control token: a special one, or an added one that the template has.
class ToolChat {
 public:
  // `tokenizer` must outlive it. Throws InputError unless the template writes tools and results,
  // and calls in a known syntax.
  ToolChat(ChatTemplate chat_template, const Tokenizer& tokenizer);

  const Syntax& syntax() const { return *syntax_; }
  // What the template ends a turn with if it has calls.
  TokenId end_of_calls() const { return end_of_calls_; }

  // `observed` says, by a message's index, where an environment's text starts in it.
  Context prompt(Conversation conversation,
                 const std::map<std::size_t, std::size_t>& observed = {}) const;
  // What follows the stop token of a turn whose calls have these results, which are messages. It is
  // taken from a stub of a conversation, so no earlier token changes.
  Context results(const Json& messages, const Json& arguments) const;

  // `ids` lack the stop token.
  Reply read(std::span<const TokenId> ids, const Json& tools, const ThoughtTags* thought) const;

  // The first `tokens` tokens of `text`, and a note if there were more.
  std::string cut(std::string_view text, std::int64_t tokens) const;

 private:
  std::string render_stub(const Json& results, const Json& arguments) const;
  void find_syntax();
  void find_end_of_calls(std::string_view rendered);
  bool is_control(TokenId id) const;
  std::string shielded(std::string_view text) const;
  Context encode(std::string_view text, bool follows_a_turn) const;

  ChatWriter writer_;
  const Tokenizer* tokenizer_;
  const Syntax* syntax_ = nullptr;
  bool writes_calls_ = true;  // Granite's leaves them to a reply's content.
  TokenId end_of_calls_ = 0;
};

}  // namespace ftune::tools
