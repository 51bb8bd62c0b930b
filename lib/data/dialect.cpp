#include "data/dialect.hpp"

#include <optional>
#include <string_view>
#include <utility>

#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "data/pictures/marks.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::string_view question = "ProbeQuestion";
constexpr std::string_view thought = "ProbeThought";

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool holds_once(std::string_view text, std::string_view part) {
  return holds(text, part) && text.find(part) == text.rfind(part);
}

// Empty if the template refuses.
std::string try_render(const ChatTemplate& chat_template, const Conversation& conversation,
                       bool add_generation_prompt) {
  try {
    return chat_template.render(conversation, add_generation_prompt);
  } catch (const RunawayTemplate&) {
    throw;  // Otherwise every row would take as long to fail.
  } catch (const InputError&) {
    return "";
  }
}

std::string from_question(const std::string& text) {
  return holds(text, question) ? text.substr(text.find(question)) : text;
}

// What the template writes after a question, for a reply with this entry.
std::string render_reply(const ChatTemplate& chat_template, const char* key, Json value) {
  Json reply = make_message("assistant", "ProbeAnswer");
  reply[key] = std::move(value);
  if (reply.contains("tool_calls")) reply["content"] = "";
  return from_question(try_render(
      chat_template, {.messages = Json::array({make_message("user", question), reply})}, false));
}

std::optional<ThinkingSwitch> find_switch(const ChatTemplate& chat_template) {
  for (const std::string name : thinking_switches) {
    if (chat_template.arguments().contains(name)) return std::nullopt;
    const auto prompt = [&](Json arguments) {
      const std::string text =
          try_render(chat_template,
                     {.messages = Json::array({make_message("user", question)}),
                      .arguments = std::move(arguments)},
                     true);
      // Granite's `thinking` only words the system message, and asks for tags of its own.
      return name == "thinking" ? from_question(text) : text;
    };
    const std::string off = prompt({{name, false}});
    if (off != prompt({{name, true}})) return ThinkingSwitch{name, prompt(Json()) != off};
  }
  return std::nullopt;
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

bool writes_only_parts(const ChatTemplate& chat_template) {
  const auto writes = [&](Json content) {
    Json message = make_message("user", "");
    message["content"] = std::move(content);
    return holds(try_render(chat_template, {.messages = Json::array({message})}, true), question);
  };
  return !writes(question) && writes(as_content_parts(question));
}

Json as_parts(std::string_view reasoning, const Json& answer) {
  return Json::array({Json{{"type", "thinking"}, {"thinking", reasoning}},
                      Json{{"type", "text"}, {"text", answer}}});
}

}  // namespace

Dialect::Dialect(const ChatTemplate& chat_template)
    : wants_argument_text_(wants_argument_text(chat_template)),
      wants_parts_(writes_only_parts(chat_template)),
      switch_(find_switch(chat_template)) {
  for (const ThoughtTags& tags : thought_tags) {
    if (tags_ == nullptr && holds(chat_template.source(), tags.opening)) tags_ = &tags;
  }
  find_reasoning(chat_template);
}

void Dialect::find_reasoning(const ChatTemplate& chat_template) {
  std::string with_tags;
  if (tags_ != nullptr) {
    with_tags = render_reply(chat_template, "content",
                             fmt::format("{}{}{}ProbeAnswer", tags_->start, thought, tags_->end));
    takes_thought_ = holds_once(with_tags, tags_->opening) && holds_once(with_tags, thought) &&
                     holds_once(with_tags, tags_->closing);
  }
  for (const char* field : {"reasoning_content", "reasoning", "thinking"}) {
    if (!holds(render_reply(chat_template, field, thought), thought)) continue;
    reasoning_ = Reasoning::in_field;
    field_ = field;
    return;
  }
  const std::string with_parts = render_reply(chat_template, "content", as_parts(thought, "A"));
  if (holds(with_parts, thought) && !holds(with_parts, "type")) {
    reasoning_ = Reasoning::in_part;
  } else if (holds(with_tags, thought)) {
    reasoning_ = Reasoning::in_tags;
    const std::string bare =
        render_reply(chat_template, "content", fmt::format("{}{}A", thought, tags_->closing));
    opens_thought_ = opened_thought(bare.substr(0, bare.find(thought))) != nullptr;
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
  const std::optional<Thought> own = find_thought(message);
  std::string reasoning = reasoning_of(message);
  if (own && own->is_opened && own->tags == tags_ && takes_thought_ && !reasoning.empty()) return;
  if (!own) reasoning = message.value("reasoning_content", "");  // With its blanks.
  remove_reasoning(message);
  if (!reasoning.empty()) put_reasoning(message, reasoning);
}

void Dialect::put_reasoning(Json& reply, const std::string& reasoning) const {
  if (reasoning_ == Reasoning::in_field) {
    reply[field_] = reasoning;
  } else if (reasoning_ == Reasoning::in_part) {
    reply["content"] = as_parts(reasoning, reply["content"]);
  } else {
    reply["content"] = fmt::format("{}{}{}{}", opens_thought_ ? "" : tags_->start, trim(reasoning),
                                   tags_->end, content_of(reply));
  }
}

}  // namespace ftune
