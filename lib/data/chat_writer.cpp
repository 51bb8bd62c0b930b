#include "data/chat_writer.hpp"

#include <algorithm>
#include <utility>

#include "data/masks.hpp"
#include "data/messages.hpp"
#include "data/pictures/marks.hpp"
#include "data/pieces.hpp"
#include "data/thought.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;

// Where the bytes of a reply's fields are in its passage.
class ReplyMap {
 public:
  ReplyMap(const Json& reply, const Passage& passage, const std::vector<Piece>& pieces,
           const Places& places)
      : reply_begin_(passage.reply.begin) {
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      if (!places[i]) continue;  // The check for unwritten text reports it.
      const std::string_view text =
          pieces[i].bytes.of(reply[pieces[i].field].get_ref<const std::string&>());
      if (*places[i] > passage.text.size() ||
          !std::string_view(passage.text).substr(*places[i]).starts_with(text)) {
        throw InputError(
            "the chat template rewrites a reply of which only a part is to be learnt, so that "
            "part can't be found. Mask the whole reply or none of it");
      }
      written_.emplace_back(pieces[i], *places[i]);
    }
    std::ranges::sort(written_, {}, [](const auto& one) { return one.first.bytes.begin; });
  }

  // A byte that the template doesn't copy, such as a tag's, counts as the next one that it does.
  std::size_t place(const std::string& field, std::size_t offset) const {
    std::size_t end = reply_begin_;
    for (const auto& [piece, start] : written_) {
      end = std::max(end, start + piece.bytes.end - piece.bytes.begin);
      if (piece.field != field || offset > piece.bytes.end) continue;
      if (offset == 0 && piece.kind == Piece::Kind::reasoning) return reply_begin_;
      return start + std::max(offset, piece.bytes.begin) - piece.bytes.begin;
    }
    return end;
  }

 private:
  std::size_t reply_begin_;
  std::vector<std::pair<Piece, std::size_t>> written_;
};

// Some prompts open a thought that the finished turn lacks, or never closes.
void close_thought(Passage& passage, const std::string& reasoning) {
  const ThoughtTags* tags = opened_thought(Span{0, passage.prompt_size}.of(passage.text));
  const std::string_view turn = Span{passage.prompt_size, passage.reply.end}.of(passage.text);
  if (tags == nullptr || turn.find(tags->closing) != nowhere) return;
  const std::string rest(turn.substr(std::min(turn.find_first_not_of('\n'), turn.size())));
  passage.text.resize(passage.prompt_size);
  passage.text += fmt::format("{}{}{}", reasoning, tags->end, rest);
  passage.reply = {passage.prompt_size, passage.text.size()};
  passage.is_as_finished = false;
}

}  // namespace

ChatWriter::ChatWriter(ChatTemplate chat_template, std::vector<std::string> stops,
                       PictureTokens pictures)
    : template_(std::move(chat_template)),
      dialect_(template_),
      stops_(std::move(stops)),
      pictures_(std::move(pictures)) {}

bool ChatWriter::match_thinking(Conversation& conversation, const Json& reply) const {
  const bool thinks = !reasoning_of(reply).empty();
  const std::optional<ThinkingSwitch>& thinking = thinking_switch();
  if (!thinking) return thinks;
  Json& arguments = conversation.arguments;
  if (arguments.contains(thinking->name)) return arguments[thinking->name] != false;
  if (thinks != thinking->is_on) arguments[thinking->name] = thinks;
  return thinks;
}

std::string ChatWriter::finished(const Conversation& conversation) const {
  return render(conversation, false);
}

WrittenPrompt ChatWriter::prompt(Conversation conversation) const {
  // A begun reply is finished with this, and the text is cut off where it stands.
  constexpr std::string_view rest = "~59302718~";
  Json& last = conversation.messages.back();
  const bool is_begun = is_reply(last);
  if (is_begun) {
    const ThoughtTags* tags = unfinished_thought(content_of(last));
    last["content"] =
        fmt::format("{}{}{}", content_of(last), rest, tags != nullptr ? tags->closing : "");
    match_thinking(conversation, last);
  }
  const auto write = [&](const Conversation& some) {
    return is_begun ? unmasked_passage(some).text : render(some, true);
  };
  WrittenPrompt prompt{.text = write(conversation)};
  if (is_begun) {
    const std::size_t end = prompt.text.rfind(rest);
    if (end == nowhere) {
      throw InputError(
          "the chat template leaves out the reply that the prompt begins. End the prompt with a "
          "user's turn");
    }
    prompt.text.resize(end);
  }
  prompt.pieces = mark_pieces(conversation);
  prompt.places = find_pieces(write(conversation), prompt.pieces.size());
  return prompt;
}

Passage ChatWriter::passage(const Conversation& conversation) const {
  Passage passage = unmasked_passage(conversation);
  const Json& reply = conversation.messages.back();
  if (has_masked_bytes(reply) || begun_size(reply)) place_masks(conversation, passage);
  return passage;
}

std::size_t ChatWriter::closing_stop_size(std::string_view turn) const {
  const auto stop =
      std::ranges::find_if(stops_, [&](const std::string& one) { return turn.ends_with(one); });
  return stop == stops_.end() ? 0 : stop->size();
}

Conversation ChatWriter::adapted(Conversation conversation) const {
  for (Json& message : conversation.messages) {
    const bool has_picture = has_picture_mark(content_of(message));
    dialect_.adapt(message);
    if (message["content"].is_string() && (has_picture || dialect_.wants_parts()))
      message["content"] = as_content_parts(content_of(message));
  }
  return conversation;
}

std::string ChatWriter::render(const Conversation& conversation, bool add_generation_prompt) const {
  return pictures_.expand(template_.render(adapted(conversation), add_generation_prompt),
                          conversation.messages);
}

// All pictures come before the reply, so it moves by as much as the text grows.
RenderedReply ChatWriter::render_last_reply(const Conversation& conversation) const {
  RenderedReply rendered = template_.render_last_reply(adapted(conversation));
  const std::size_t size = rendered.text.size();
  rendered.text = pictures_.expand(std::move(rendered.text), conversation.messages);
  rendered.turn.begin += rendered.text.size() - size;
  rendered.turn.end += rendered.text.size() - size;
  if (rendered.prompt)
    rendered.prompt = pictures_.expand(*std::move(rendered.prompt), conversation.messages);
  return rendered;
}

std::size_t ChatWriter::count_stops(std::string_view text) const {
  std::size_t count = 0;
  for (const std::string& stop : stops_) {
    for (auto at = text.find(stop); at != nowhere; at = text.find(stop, at + 1)) ++count;
  }
  return count;
}

RenderedReply ChatWriter::render_turn(const Conversation& conversation,
                                      bool& is_as_finished) const {
  RenderedReply rendered = render_last_reply(conversation);
  const Json& reply = conversation.messages.back();
  // A prompt that has closed the thought leaves no place for reasoning.
  if (rendered.prompt && ends_with_thought(*rendered.prompt) && !reasoning_of(reply).empty()) {
    Conversation without = conversation;
    remove_reasoning(without.messages.back());
    is_as_finished = false;
    return render_last_reply(without);
  }
  // Nemotron Nano 2 stops between a reply's words and its calls, unless a result follows.
  const std::size_t stops = count_stops(rendered.turn.of(rendered.text));
  if (stops > 1 && reply.contains("tool_calls") && stops > count_stops(reply.dump()) + 1) {
    Conversation answered = conversation;
    answered.messages.push_back(make_message("tool", ""));
    answered.messages.back()["tool_call_id"] = reply["tool_calls"].front()["id"];
    RenderedReply other = render_last_reply(answered);
    if (count_stops(other.turn.of(other.text)) < stops) {
      other.text.resize(other.turn.end);
      is_as_finished = false;
      return other;
    }
  }
  return rendered;
}

Passage ChatWriter::unmasked_passage(const Conversation& conversation) const {
  Passage passage;
  auto [text, turn, prompt] = render_turn(conversation, passage.is_as_finished);
  if (turn.begin == turn.end) return {.text = std::move(text)};
  if (prompt && !text.starts_with(*prompt)) {
    text = *prompt + std::string(turn.of(text));
    turn = {prompt->size(), text.size()};
    passage.is_as_finished = false;
  }
  passage.text = std::move(text);
  passage.prompt_size = prompt ? std::min(prompt->size(), turn.end) : 0;
  passage.reply = {std::max(turn.begin, passage.prompt_size), turn.end};

  const std::string reasoning = reasoning_of(conversation.messages.back());
  close_thought(passage, reasoning);
  if (reasoning.empty() && (dialect_.writes_reasoning() || !passage.is_as_finished)) {
    passage.reply.begin += empty_thought_size(passage.reply.of(passage.text));
  }
  return passage;
}

void ChatWriter::place_masks(const Conversation& conversation, Passage& passage) const {
  const Json& reply = conversation.messages.back();
  Conversation marked = conversation;
  const std::vector<Piece> pieces = mark_last_text(marked);
  const ReplyMap map(reply, passage, pieces,
                     find_pieces(unmasked_passage(marked).text, pieces.size()));
  for (const char* field : {"content", "reasoning_content"}) {
    for (const auto [begin, end] : masked_bytes(reply, field)) {
      passage.masked.push_back({map.place(field, begin), map.place(field, end)});
    }
  }
  if (const std::optional<std::size_t> begun = begun_size(reply)) {
    passage.prompt_size = map.place("content", *begun);
    passage.reply.begin = std::clamp(passage.prompt_size, passage.reply.begin, passage.reply.end);
  }
}

}  // namespace ftune
