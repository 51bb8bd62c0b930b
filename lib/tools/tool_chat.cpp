#include "tools/tool_chat.hpp"

#include <algorithm>
#include <utility>

#include "data/messages.hpp"
#include "support/error.hpp"
#include "support/split.hpp"
#include "support/strings.hpp"
#include "text/utf8.hpp"

namespace ftune::tools {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;
constexpr std::string_view question = "ProbeQuestion";
constexpr std::string_view argument = "ProbeKey";
constexpr std::string_view result = "ProbeResult";
// A character for private use. The text on either side of one is encoded by itself.
constexpr std::string_view seam = "\U0010FFFD";

bool holds(std::string_view text, std::string_view part) { return text.find(part) != nowhere; }

[[noreturn]] void refuse_template(std::string_view why) {
  throw InputError(
      "the chat template {}, so the model can't be given tools. Set dataset.chat_template to one "
      "that has tools; docs/tools.md lists the syntaxes that ftune reads",
      why);
}

Json probe_tools() {
  const Json properties{{argument, {{"type", "integer"}, {"description", "A number."}}}};
  const Json parameters{{"type", "object"}, {"properties", properties}, {"required", {argument}}};
  const Json function{
      {"name", "ProbeTool"}, {"description", "A probe."}, {"parameters", parameters}};
  return Json::array({Json{{"type", "function"}, {"function", function}}});
}

}  // namespace

ToolChat::ToolChat(ChatTemplate chat_template, const Tokenizer& tokenizer)
    : writer_(std::move(chat_template), {}), tokenizer_(&tokenizer) {
  const Json asked = Json::array({make_message("user", question)});
  if (!holds(writer_.prompt({asked, probe_tools()}).text, "ProbeTool"))
    refuse_template("leaves tools out");
  find_syntax();
}

// The stub has one call, as in TRL, since some templates refuse more.
std::string ToolChat::render_stub(const Json& results, const Json& arguments) const {
  Json reply = make_message("assistant", writes_calls_ ? "" : argument);
  if (writes_calls_) {
    const Json function{{"name", results.front()["name"]}, {"arguments", {{argument, 1}}}};
    reply["tool_calls"].push_back(
        {{"id", "call_0000"}, {"type", "function"}, {"function", function}});
  }
  Json messages = Json::array({make_message("user", question), reply});
  for (Json message : results) {
    message["tool_call_id"] = fmt::format("call_{:04}", messages.size() - 2);
    messages.push_back(std::move(message));
  }
  return writer_.prompt({.messages = std::move(messages), .arguments = arguments}).text;
}

void ToolChat::find_syntax() {
  Json results = Json::array({make_message("tool", result)});
  results.front()["name"] = "ProbeTool";
  const std::string prompt = writer_.prompt({Json::array({make_message("user", question)})}).text;
  std::string rendered = render_stub(results, {});
  if (!holds(rendered, result)) refuse_template("leaves tools' results out");
  writes_calls_ = holds(rendered, argument);
  if (!writes_calls_) rendered = render_stub(results, {});
  rendered.resize(rendered.find(result));

  const std::string_view reply =
      std::string_view(rendered).substr(rendered.starts_with(prompt) ? prompt.size() : 0);
  const auto is_written = [&](const Syntax& syntax) {
    if (!writes_calls_)
      return !syntax.opening.empty() && holds(writer_.chat_template().source(), syntax.opening);
    const std::vector<Call> calls = read_reply(reply, syntax, probe_tools(), nullptr).calls;
    return !calls.empty() && calls.front().name == "ProbeTool" &&
           calls.front().arguments == Json{{argument, 1}};
  };
  const auto found = std::ranges::find_if(syntaxes(), is_written);
  if (found == syntaxes().end())
    refuse_template("writes calls in an unknown syntax, or not at all");
  syntax_ = &*found;
  find_end_of_calls(rendered);
}

void ToolChat::find_end_of_calls(std::string_view rendered) {
  std::size_t from = rendered.find(argument);
  if (from != nowhere && writes_calls_)
    from = rendered.find(syntax_->closing, from) + syntax_->closing.size();
  const Encoding encoding = tokenizer_->encode(rendered, Tokenizer::Specials::none);
  for (std::size_t i = 0; i < encoding.ids.size(); ++i) {
    end_of_calls_ = encoding.ids[i];
    if (encoding.spans[i].begin >= from && is_control(end_of_calls_)) return;
  }
  refuse_template("ends a call with no special token of this model's");
}

bool ToolChat::is_control(TokenId id) const {
  if (!tokenizer_->is_added(id)) return false;
  const std::string piece = tokenizer_->piece(id);
  const auto is_thought_tag = [&](const ThoughtTags& tags) {
    return piece == tags.opening || piece == tags.closing;
  };
  return tokenizer_->is_special(id) || std::ranges::any_of(thought_tags, is_thought_tag) ||
         (!trim(piece).empty() && holds(writer_.chat_template().source(), piece));
}

// A seam goes into each control token that the text spells. Breaking one can lay another bare.
std::string ToolChat::shielded(std::string_view text) const {
  std::string parted;
  for (const std::string_view part : split_at(text, seam)) {
    if (part.begin() != text.begin()) parted += utf8::replacement;
    parted += part;
  }
  for (std::size_t size = 0; std::exchange(size, parted.size()) != parted.size();) {
    const auto [ids, spans] = tokenizer_->encode(parted, Tokenizer::Specials::none);
    std::string next;
    std::size_t copied = 0;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const std::string_view spelled = trim(spans[i].of(parted));
      if (!is_control(ids[i]) || spelled.empty() || holds(spelled, seam)) continue;
      const std::size_t first = utf8::at(spelled, 0).size;
      const std::size_t start = spelled.data() - parted.data();
      next.append(parted, copied, start - copied);
      if (first < spelled.size()) next.append(spelled.substr(0, first)).append(seam);
      copied = start + first;
    }
    parted = next.append(parted, copied);
  }
  return parted;
}

// Some tokenizers treat the start of a text specially, so a later part is encoded after a token.
Context ToolChat::encode(std::string_view text, bool follows_a_turn) const {
  Context context{.thought = opened_thought(text)};
  for (const std::string_view part : split_at(text, seam)) {
    const bool is_led = follows_a_turn || part.begin() != text.begin();
    const std::string lead = is_led ? tokenizer_->piece(end_of_calls_) : "";
    const std::vector<TokenId> ids =
        tokenizer_->encode(lead + std::string(part), Tokenizer::Specials::none).ids;
    const auto start = is_led ? std::ranges::find(ids, end_of_calls_) + 1 : ids.begin();
    context.ids.insert(context.ids.end(), start, ids.end());
  }
  return context;
}

Context ToolChat::prompt(Conversation conversation,
                         const std::map<std::size_t, std::size_t>& observed) const {
  for (std::size_t i = 0; i < conversation.messages.size(); ++i) {
    Json& message = conversation.messages[i];
    const bool is_result = message["role"] == "tool";
    if (!is_result && !observed.contains(i)) continue;
    auto& content = message["content"].get_ref<std::string&>();
    const std::size_t start = is_result ? 0 : observed.at(i);
    content = content.substr(0, start) + shielded(content.substr(start));
  }
  return encode(writer_.prompt(std::move(conversation)).text, /*follows_a_turn=*/false);
}

Context ToolChat::results(const Json& messages, const Json& arguments) const {
  Json safe = messages;
  for (Json& message : safe) {
    for (const char* key : {"name", "content"})
      message[key] = shielded(message[key].get_ref<std::string&>());
  }
  const std::string text = render_stub(safe, arguments);
  const std::string end = tokenizer_->piece(end_of_calls_);
  const std::size_t at = text.find(end, text.find(argument));
  if (at == nowhere) throw Error("the chat template wrote no {} before a tool's result", end);
  return encode(std::string_view(text).substr(at + end.size()), /*follows_a_turn=*/true);
}

Reply ToolChat::read(std::span<const TokenId> ids, const Json& tools,
                     const ThoughtTags* thought) const {
  return read_reply(tokenizer_->decode(ids), *syntax_, tools, thought);
}

std::string ToolChat::cut(std::string_view text, std::int64_t tokens) const {
  constexpr std::int64_t kLongestToken = 256;  // So that a huge result isn't encoded whole.
  std::string start = utf8::repair(text.substr(0, tokens * kLongestToken));
  const std::vector<Span> spans = tokenizer_->encode(start, Tokenizer::Specials::none).spans;
  if (std::ssize(spans) <= tokens && start == text) return start;
  return start.substr(0, std::ssize(spans) > tokens ? spans[tokens].begin : nowhere) + " [cut off]";
}

}  // namespace ftune::tools
