#include "data/pieces.hpp"

#include <charconv>
#include <ranges>
#include <utility>

#include "data/messages.hpp"
#include "data/pictures/marks.hpp"
#include "data/thought.hpp"
#include "text/utf8.hpp"

namespace ftune {
namespace {

using Kind = Piece::Kind;

// A mark is this, a number and a tilde: no escaping or change of case alters it. Piece N stands
// between 2N and 2N + 1.
constexpr std::string_view stem = "~80417265~";

// Marks go inside the blanks, so that a template trims what it would have.
void mark(Json& value, Span bytes, Piece piece, std::vector<Piece>& pieces) {
  auto& text = value.get_ref<std::string&>();
  bytes.begin += utf8::leading_space(bytes.of(text));
  bytes.end -= utf8::trailing_space(bytes.of(text));
  if (bytes.begin == bytes.end) return;
  text.insert(bytes.end, fmt::format("{}{}~", stem, 2 * pieces.size() + 1));
  text.insert(bytes.begin, fmt::format("{}{}~", stem, 2 * pieces.size()));
  piece.bytes = bytes;
  pieces.push_back(std::move(piece));
}

void mark_whole(Json& value, Piece piece, std::vector<Piece>& pieces) {
  if (!value.is_string()) return;
  mark(value, {0, value.get_ref<const std::string&>().size()}, std::move(piece), pieces);
}

void mark_text(Json& message, std::size_t index, std::vector<Piece>& pieces) {
  const auto piece = [&](Kind kind, const char* field) {
    return Piece{.kind = kind, .message = index, .field = field, .name = message["role"]};
  };
  const std::optional<Thought> thought = find_thought(message);
  Json& content = message["content"];
  // Each text between pictures is a part of its own, which a template may trim.
  if (const std::vector<Span> parts = text_around_marks(content_of(message)); parts.size() > 1) {
    for (const Span part : parts | std::views::reverse)
      mark(content, part, piece(Kind::text, "content"), pieces);
    return;
  }
  // The answer comes first, because its marks don't move the reasoning.
  mark(content, {thought ? thought->answer_begin : 0, content.get_ref<std::string&>().size()},
       piece(Kind::text, "content"), pieces);
  if (thought) mark(content, thought->reasoning, piece(Kind::reasoning, "content"), pieces);
  if (message.contains("reasoning_content")) {
    mark_whole(message["reasoning_content"], piece(Kind::reasoning, "reasoning_content"), pieces);
  }
}

void mark_call(Json& function, std::size_t index, std::vector<Piece>& pieces) {
  mark_whole(function["name"], {.kind = Kind::call, .message = index, .name = function["name"]},
             pieces);
  for (auto& [name, value] : function["arguments"].get_ref<Json::object_t&>()) {
    mark_whole(value, {.kind = Kind::argument, .message = index, .name = name}, pieces);
  }
}

}  // namespace

std::string describe(const Piece& piece, const Json& messages) {
  const std::string name = Json(piece.name).dump();
  if (piece.kind == Kind::call) return "the call of " + name;
  if (piece.kind == Kind::argument) return "a call's argument " + name;
  if (piece.kind == Kind::tool) return "the tool " + name;
  constexpr std::size_t longest = 40;
  const std::string_view text =
      piece.bytes.of(messages[piece.message.value()][piece.field].get_ref<const std::string&>());
  const Json start = std::string(text.substr(0, longest)) + (text.size() > longest ? "…" : "");
  return fmt::format("the {}'s {} {}", piece.name, piece.kind == Kind::text ? "text" : "reasoning",
                     start.dump(-1, ' ', false, Json::error_handler_t::ignore));
}

std::vector<Piece> mark_pieces(Conversation& conversation) {
  std::vector<Piece> pieces;
  for (std::size_t i = 0; i < conversation.messages.size(); ++i) {
    Json& message = conversation.messages[i];
    mark_text(message, i, pieces);
    for (const char* field : other_text_keys) {
      if (!message.contains(field)) continue;
      mark_whole(message[field],
                 {.kind = Kind::text, .message = i, .field = field, .name = message["role"]},
                 pieces);
    }
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) mark_call(call["function"], i, pieces);
  }
  for (Json& tool : conversation.tools) {
    Json& function = tool.contains("function") ? tool["function"] : tool;
    if (!function.contains("name") || !function["name"].is_string()) continue;
    mark_whole(function["name"], {.kind = Kind::tool, .name = function["name"]}, pieces);
  }
  return pieces;
}

std::vector<Piece> mark_last_text(Conversation& conversation) {
  std::vector<Piece> pieces;
  mark_text(conversation.messages.back(), conversation.messages.size() - 1, pieces);
  return pieces;
}

Places find_pieces(std::string_view marked, std::size_t count) {
  Places starts(count);
  Places whole(count);
  std::size_t in_marks = 0;
  for (std::size_t at = marked.find(stem); at != std::string_view::npos;
       at = marked.find(stem, at + 1)) {
    std::size_t number = 0;
    const auto [end, error] =
        std::from_chars(marked.data() + at + stem.size(), marked.data() + marked.size(), number);
    if (error != std::errc() || number / 2 >= count) continue;
    if (number % 2 == 0) starts[number / 2] = at - in_marks;
    if (number % 2 == 1) whole[number / 2] = starts[number / 2];
    in_marks += end + 1 - (marked.data() + at);
  }
  return whole;
}

}  // namespace ftune
