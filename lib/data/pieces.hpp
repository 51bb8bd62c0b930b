// Which of a conversation's texts a template writes, and where. Searching for a text would be
// fooled by another like it, and would miss one that was escaped. So a copy of the conversation is
// rendered, in which each text stands between two numbered marks.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/json.hpp"
#include "text/chat_template.hpp"
#include "text/span.hpp"

namespace ftune {

struct Piece {
  enum class Kind { text, reasoning, call, argument, tool };

  Kind kind;
  std::optional<std::size_t> message;  // Its index; a tool has none.
  // For text and reasoning, where it is in the message, less the blanks around it.
  std::string field;
  Span bytes;
  std::string name;  // Of the role, the function, the argument or the tool.
};

// As in `the call of "fly"`. `messages` are the unmarked ones.
std::string describe(const Piece& piece, const Json& messages);

// These put the marks in, and return the pieces by their numbers.
std::vector<Piece> mark_pieces(Conversation& conversation);
std::vector<Piece> mark_last_text(Conversation& conversation);

// For each of `count` pieces that is whole in `marked`, where it would start without any marks.
using Places = std::vector<std::optional<std::size_t>>;
Places find_pieces(std::string_view marked, std::size_t count);

}  // namespace ftune
