#include "data/dialect.hpp"

#include <optional>
#include <string_view>
#include <utility>

#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::string_view opening = "<think>";
constexpr std::string_view closing = "</think>";

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool holds_once(std::string_view text, std::string_view part) {
  return holds(text, part) && text.find(part) == text.rfind(part);
}

// Content that starts with reasoning. Models whose prompt opens the block write only its end.
struct Block {
  bool is_opened;
  std::string reasoning;
  std::string answer;
};

std::optional<Block> find_block(const Json& message) {
  if (!is_reply(message)) return std::nullopt;
  const std::string_view content = message["content"].get_ref<const std::string&>();
  const std::size_t end = content.find(closing);
  if (end == std::string_view::npos) return std::nullopt;
  std::string_view reasoning = trim(content.substr(0, end));
  const bool is_opened = reasoning.starts_with(opening);
  if (is_opened) reasoning.remove_prefix(opening.size());
  if (holds(reasoning, opening)) return std::nullopt;  // The reply only speaks of the tags.
  std::string answer(content.substr(end + closing.size()));
  answer.erase(0, answer.find_first_not_of('\n'));
  return Block{is_opened, std::string(trim(reasoning)), std::move(answer)};
}

// What the template writes after a question, for a reply with this entry; empty if it refuses.
std::string render_reply(const ChatTemplate& chat_template, const char* key, Json value) {
  constexpr std::string_view question = "ProbeQuestion";
  Json reply = make_message("assistant", "ProbeAnswer");
  reply[key] = std::move(value);
  if (reply.contains("tool_calls")) reply["content"] = "";
  try {
    const std::string text = chat_template.render(
        {.messages = Json::array({make_message("user", question), reply})}, false);
    return holds(text, question) ? text.substr(text.find(question)) : text;
  } catch (const RunawayTemplate&) {
    throw;  // Otherwise every row would take as long to fail.
  } catch (const InputError&) {
    return "";
  }
}

bool wants_argument_text(const ChatTemplate& chat_template) {
  const auto render = [&](const Json& arguments) {
    const Json call{{"id", "call_0000"},
                    {"type", "function"},
                    {"function", {{"name", "probe"}, {"arguments", arguments}}}};
    return render_reply(chat_template, "tool_calls", Json::array({call}));
  };
  const Json arguments{{"ProbeKey", 1}};
  const std::string as_object = render(arguments);
  // A template that prints the object as it is gets Python's quotes, not JSON's.
  if (holds(as_object, "ProbeKey") && !holds(as_object, "{'ProbeKey'")) return false;
  return holds(render(to_spaced_text(arguments)), to_spaced_text(arguments));
}

Json as_parts(const std::string& reasoning, const Json& answer) {
  return Json::array({Json{{"type", "thinking"}, {"thinking", reasoning}},
                      Json{{"type", "text"}, {"text", answer}}});
}

}  // namespace

Dialect::Dialect(const ChatTemplate& chat_template)
    : wants_argument_text_(wants_argument_text(chat_template)) {
  const std::string thought = "ProbeThought";
  const std::string with_block =
      render_reply(chat_template, "content", "<think>\n" + thought + "\n</think>\n\nProbeAnswer");
  takes_block_ = holds_once(with_block, opening) && holds_once(with_block, closing);

  for (const char* field : {"reasoning_content", "reasoning", "thinking"}) {
    if (!holds(render_reply(chat_template, field, thought), thought)) continue;
    reasoning_ = Reasoning::in_field;
    field_ = field;
    return;
  }
  const std::string with_parts = render_reply(chat_template, "content", as_parts(thought, "A"));
  if (holds(with_parts, thought) && !holds(with_parts, "type")) {
    reasoning_ = Reasoning::in_part;
  } else if (holds(chat_template.source(), opening) && holds(with_block, thought)) {
    reasoning_ = Reasoning::in_tags;
    const std::string bare = render_reply(chat_template, "content", thought + "</think>A");
    opens_block_ = trim(std::string_view(bare).substr(0, bare.find(thought))).ends_with(opening);
  }
}

void Dialect::adapt(Json& message) const {
  if (wants_argument_text_ && message.contains("tool_calls")) {
    for (Json& call : message["tool_calls"]) {
      Json& arguments = call["function"]["arguments"];
      arguments = to_spaced_text(arguments);
    }
  }
  if (!writes_reasoning()) return;
  if (message.contains("reasoning_content")) {
    const std::string reasoning = message["reasoning_content"];
    message.erase("reasoning_content");
    put_reasoning(message, reasoning);
  } else if (const auto block = find_block(message); block && !(block->is_opened && takes_block_)) {
    message["content"] = block->answer;
    put_reasoning(message, block->reasoning);
  }
}

void Dialect::put_reasoning(Json& reply, const std::string& reasoning) const {
  if (reasoning_ == Reasoning::in_field) {
    reply[field_] = reasoning;
  } else if (reasoning_ == Reasoning::in_part) {
    reply["content"] = as_parts(reasoning, reply["content"]);
  } else {
    reply["content"] = fmt::format("{}{}\n</think>\n\n{}", opens_block_ ? "" : "<think>\n",
                                   trim(reasoning), reply["content"].get<std::string>());
  }
}

std::string reasoning_of(const Json& message) {
  if (message.contains("reasoning_content")) {
    return std::string(trim(message["reasoning_content"].get_ref<const std::string&>()));
  }
  const std::optional<Block> block = find_block(message);
  return block ? block->reasoning : "";
}

}  // namespace ftune
