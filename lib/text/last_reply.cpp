#include "text/last_reply.hpp"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text/jinja/characters.hpp"

namespace ftune {
namespace {

using jinja::Fault;
using jinja::List;
using jinja::Output;
using jinja::Value;

std::string role_of(const Value& message) {
  if (!message.is(jinja::Kind::dict)) return "";
  const Value* role = jinja::find(message.entries(), "role");
  return role != nullptr && role->is(jinja::Kind::string) ? role->string() : "";
}

bool is_blank(std::string_view text) { return jinja::strip_start(text).empty(); }
bool encloses(Span outer, Span inner) {
  return outer.begin <= inner.begin && inner.end <= outer.end;
}

// The length of the start that two texts share, less a tag in which they part: <think> and
// <tool_call> have nothing in common.
std::size_t shared_start(std::string_view text, std::string_view other) {
  const auto shared =
      static_cast<std::size_t>(std::ranges::mismatch(text, other).in1 - text.begin());
  if (shared == text.size()) return shared;
  const std::size_t bracket = text.substr(0, shared).find_last_of("<[]>\n ");
  const bool in_tag = bracket < shared && (text[bracket] == '<' || text[bracket] == '[');
  return in_tag ? bracket : shared;
}

// For each message, the spans in which a loop that had it as its item wrote more than whitespace.
std::vector<std::vector<Span>> passes_by_message(const List& messages, const Output& output) {
  std::unordered_map<const void*, std::size_t> indexes;
  for (std::size_t index = 0; index < messages.size(); ++index) {
    indexes[messages[index].identity()] = index;
  }
  std::vector<std::vector<Span>> passes(messages.size());
  for (const auto& [item, span] : output.passes) {
    const auto found = indexes.find(item);
    if (found != indexes.end() && !is_blank(span.of(output.text))) {
      passes[found->second].push_back(span);
    }
  }
  return passes;
}

// What the template writes when the conversation stops just before an assistant message.
struct Prompt {
  std::optional<std::string> text;  // All of it, unless the real messages got none.
  std::string history;              // The text before the header; empty if it is of no use.
  std::string header;               // What `add_generation_prompt` adds.
  std::string trailer;              // What is added without it, such as a final EOS.
  bool has_stand_in = false;        // Whether `history` ends in a question that we made up.
  bool closes_late = false;         // Whether a message is closed after its pass through the loop.
};

// Where a generation prompt's `header` ends, if `text` has it or, if `loosely`, has all but its
// last whitespace or tags, such as an opening <think>.
std::optional<std::size_t> end_of_header(std::string_view header, std::string_view text,
                                         bool loosely) {
  const std::size_t shared = shared_start(header, text);
  if (shared == header.size()) return shared;
  const std::string_view lacking = jinja::strip_start(header.substr(shared));
  const bool lacks_tags = shared > 0 && (lacking.starts_with('<') || lacking.starts_with('['));
  return loosely && (lacking.empty() || lacks_tags) ? std::optional(shared) : std::nullopt;
}

class TurnFinder {
 public:
  TurnFinder(const List& messages, const Output& whole, const RenderMessages& render)
      : messages_(messages),
        text_(whole.text),
        render_(render),
        passes_(passes_by_message(messages, whole)) {
    for (std::size_t index = 0; index < messages.size(); ++index) {
      if (role_of(messages[index]) == "assistant") replies_.push_back(index);
      for (const Span pass : passes_[index]) pass_ends_.push_back(pass.end);
    }
    std::ranges::sort(pass_ends_);
  }

  LastReply find(const std::vector<Span>& blocks) const {
    if (replies_.empty()) throw Fault("the conversation has no reply");
    const std::size_t index = replies_.back();
    if (!blocks.empty()) return marked_reply(index, from_blocks(blocks).back());
    Prompt prompt = prompt_for(index);
    if (const auto turn = after_prompt(index, prompt)) return {*turn, std::move(prompt.text)};
    throw Fault(
        "can't tell where the reply in messages[{}] starts and ends. Use a copy of the template "
        "with {{% generation %}} and {{% endgeneration %}} around each reply and its stop token",
        index);
  }

 private:
  // The template's author marked the turns. Blocks of one message that only whitespace parts are
  // one.
  std::vector<Span> from_blocks(const std::vector<Span>& blocks) const {
    std::vector<Span> turns;
    auto block = blocks.begin();
    for (const std::size_t index : replies_) {
      const std::optional<Span> pass = own_pass(index);
      if (block == blocks.end() || (pass && !encloses(*pass, *block))) break;
      Span turn = *block++;
      while (pass && block != blocks.end() && encloses(*pass, *block) && turn.end <= block->begin &&
             is_blank(Span{turn.end, block->begin}.of(text_))) {
        turn.end = block++->end;
      }
      turns.push_back(turn);
    }
    if (block != blocks.end() || turns.size() != replies_.size()) {
      throw Fault(
          "the template's {} generation blocks don't match the {} assistant messages. Put exactly "
          "one {{% generation %}} block around each reply",
          blocks.size(), replies_.size());
    }
    return turns;
  }

  // A block may hold the header, which the prompt has too.
  LastReply marked_reply(std::size_t index, Span block) const {
    std::optional<Output> prompt =
        is_due(index) ? try_render(first_messages(index), true) : std::nullopt;
    if (!prompt) return {.turn = block};
    const std::size_t header_end =
        text_.starts_with(prompt->text)
            ? prompt->text.size()
            : after_prompt(index, prompt_for(index)).value_or(block).begin;
    return {{std::clamp(header_end, block.begin, block.end), block.end}, std::move(prompt->text)};
  }

  std::optional<Span> after_prompt(std::size_t index, const Prompt& prompt) const {
    const std::optional<Span> turn = by_loop(index, prompt);
    return turn ? turn : by_prefixes(index, prompt);
  }

  // Templates write a generation prompt only where a reply is due.
  bool is_due(std::size_t index) const {
    const std::string role = index == 0 ? "" : role_of(messages_[index - 1]);
    return !role.empty() && role != "system" && role != "assistant";
  }

  List first_messages(std::size_t count) const {
    return {messages_.begin(), messages_.begin() + static_cast<std::ptrdiff_t>(count)};
  }

  // Templates refuse all sorts of partial conversations.
  std::optional<Output> try_render(const List& messages, bool add_generation_prompt) const {
    try {
      return render_(messages, add_generation_prompt);
    } catch (const Fault&) {
      return std::nullopt;
    }
  }

  // The one pass that wrote the message, if it wrote no other message too.
  std::optional<Span> own_pass(std::size_t index) const {
    if (passes_[index].size() != 1) return std::nullopt;
    const Span pass = passes_[index].front();
    const auto ending_within = std::ranges::upper_bound(pass_ends_, pass.end) -
                               std::ranges::upper_bound(pass_ends_, pass.begin);
    return ending_within == 1 ? std::optional(pass) : std::nullopt;
  }

  std::optional<Prompt> prompt_after(const List& messages, bool has_stand_in) const {
    const std::optional<Output> open = try_render(messages, true);
    const std::optional<Output> closed = try_render(messages, false);
    if (!open || !closed) return std::nullopt;
    const std::size_t fork = shared_start(closed->text, open->text);
    const std::vector<Span> passes = passes_by_message(messages, *open).back();
    const std::size_t loop_end = passes.empty() ? fork : std::min(passes.back().end, fork);
    const std::string_view after_loop = Span{loop_end, fork}.of(open->text);
    std::optional<std::string> text = has_stand_in ? std::nullopt : std::optional(open->text);
    // A template that ignores `add_generation_prompt` may write the header after its loop anyway.
    if (open->text == closed->text && !after_loop.empty()) {
      return Prompt{.text = std::move(text), .header = std::string(after_loop)};
    }
    return Prompt{.text = std::move(text),
                  .history = open->text.substr(0, fork),
                  .header = open->text.substr(fork),
                  .trailer = closed->text.substr(fork),
                  .has_stand_in = has_stand_in,
                  .closes_late = !is_blank(after_loop)};
  }

  Prompt prompt_for(std::size_t index) const {
    const Value stand_in = jinja::Dict{{"role", "user"}, {"content", "Hello"}};
    List earlier = first_messages(index);
    if (!is_due(index)) earlier.push_back(stand_in);
    if (auto prompt = prompt_after(earlier, !is_due(index))) return *std::move(prompt);
    std::optional<Prompt> prompt = prompt_after({stand_in}, true);
    if (!prompt) throw Fault("the template refuses to prompt for the reply in messages[{}]", index);
    prompt->history.clear();
    return *std::move(prompt);
  }

  std::optional<Span> by_loop(std::size_t index, const Prompt& prompt) const {
    std::optional<Span> pass = own_pass(index);
    if (!pass || prompt.closes_late) return std::nullopt;
    if (pass->end == text_.size() && pass->of(text_).ends_with(prompt.trailer)) {
      pass->end -= prompt.trailer.size();
    }
    return after_header(*pass, prompt.header);
  }

  // For a message that has no pass to itself: what it adds to the conversation before it.
  std::optional<Span> by_prefixes(std::size_t index, const Prompt& prompt) const {
    const std::optional<Output> output = try_render(first_messages(index + 1), false);
    if (!output || prompt.history.empty()) return std::nullopt;
    std::string_view through = output->text;
    if (through.ends_with(prompt.trailer)) through.remove_suffix(prompt.trailer.size());
    if (!text_.starts_with(through)) return std::nullopt;
    const Span added{shared_start(prompt.history, through), through.size()};
    // A stand-in question parts from the reply within their headers, so the reply must have one.
    const bool is_anchored =
        prompt.has_stand_in ? !is_blank(prompt.header) : added.begin == prompt.history.size();
    if (!is_anchored) return std::nullopt;
    if (added.begin < added.end) return after_header(added, prompt.header);
    // The template leaves the message out, unless it writes it once a later message follows.
    return index + 1 == messages_.size() ? std::optional(added) : std::nullopt;
  }

  // The part of a message's text that follows the generation prompt's `header`.
  std::optional<Span> after_header(Span message, std::string_view header) const {
    if (!is_blank(header)) {
      header = jinja::strip_start(header);
      message.begin = message.end - jinja::strip_start(message.of(text_)).size();
    }
    for (const bool loosely : {false, true}) {
      // The header may start a little earlier, as when it first closes the message before.
      for (std::size_t lead = 0; lead <= std::min(header.size(), message.begin); ++lead) {
        const std::size_t start = message.begin - lead;
        const auto size = end_of_header(header, Span{start, message.end}.of(text_), loosely);
        if (size && (lead == 0 || *size > lead)) return Span{start + *size, message.end};
      }
    }
    return std::nullopt;
  }

  const List& messages_;
  std::string_view text_;
  const RenderMessages& render_;
  std::vector<std::vector<Span>> passes_;
  std::vector<std::size_t> pass_ends_;
  std::vector<std::size_t> replies_;  // The indexes of the assistant's messages.
};

}  // namespace

LastReply find_last_reply(const List& messages, const Output& whole, const RenderMessages& render) {
  return TurnFinder(messages, whole, render).find(whole.generations);
}

}  // namespace ftune
