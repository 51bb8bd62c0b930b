#include "text/chat_template.hpp"

#include <cstdint>
#include <filesystem>
#include <utility>

#include "support/error.hpp"
#include "text/assistant_turns.hpp"
#include "text/jinja/evaluator.hpp"
#include "text/jinja/parser.hpp"

namespace ftune {
namespace {

using jinja::Fault;
using jinja::Value;

Value to_value(const Json& json, int depth = 0) {
  constexpr int deepest = 100;
  if (depth > deepest) throw Fault("the input is nested more than {} deep", deepest);
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned() && !std::in_range<std::int64_t>(json.get<std::uint64_t>())) {
    throw Fault("the integer {} is too large; write it as a string", json.get<std::uint64_t>());
  }
  if (json.is_number()) return json.get<std::int64_t>();
  if (json.is_array()) {
    jinja::List items;
    for (const Json& item : json) items.push_back(to_value(item, depth + 1));
    return items;
  }
  if (json.is_object()) {
    jinja::Dict entries;
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(key, to_value(item, depth + 1));
    }
    return entries;
  }
  return Value::none();
}

jinja::List messages_of(const Conversation& conversation) {
  if (!conversation.messages.is_array() || conversation.messages.empty()) {
    throw Fault("a conversation must be a list of at least one message");
  }
  return to_value(conversation.messages).items();
}

// Runs `action`, and turns a Fault into an error for the user.
template <typename Action>
auto naming(const std::string& origin, const Action& action) {
  try {
    return action();
  } catch (const jinja::Exhausted& fault) {
    throw RunawayTemplate("{}:{}: {}", origin, fault.line, fault.what());
  } catch (const Fault& fault) {
    if (fault.line == 0) throw InputError("{}: {}", origin, fault.what());
    throw InputError("{}:{}: {}", origin, fault.line, fault.what());
  }
}

// tokenizer_config.json holds one template, or a list of {"name": ..., "template": ...}.
const Json* default_template(const Json& entry) {
  if (!entry.is_array()) return &entry;
  for (const Json& named : entry) {
    if (named.contains("name") && named["name"] == "default" && named.contains("template")) {
      return &named["template"];
    }
  }
  return nullptr;
}

}  // namespace

struct ChatTemplate::State {
  std::string source;
  std::string origin;
  TemplateContext context;
  jinja::Body body;
  jinja::Variables constants;  // Their names point into `context`. The first of a name counts.

  jinja::Output run(const jinja::List& messages, const Value& tools, bool prompt) const {
    jinja::Variables variables{{"messages", messages}, {"add_generation_prompt", prompt}};
    if (tools.is_given()) variables.emplace_back("tools", tools);
    variables.insert(variables.end(), constants.begin(), constants.end());
    return jinja::evaluate(body, std::move(variables), context.now);
  }
};

ChatTemplate::ChatTemplate(std::string source, std::string origin, TemplateContext context)
    : state_(new State{std::move(source), std::move(origin), std::move(context)}) {
  naming(state_->origin, [&] {
    state_->body = jinja::parse(state_->source);
    jinja::Variables& constants = state_->constants;
    if (const Json& arguments = state_->context.arguments; arguments.is_object()) {
      for (const auto& [name, value] : arguments.get_ref<const Json::object_t&>()) {
        constants.emplace_back(name, to_value(value));
      }
    } else if (!arguments.is_null()) {
      throw Fault("the template's arguments must map names to values");
    }
    for (const auto& [name, token] : state_->context.special_tokens) {
      constants.emplace_back(name, token);
    }
    constants.emplace_back("tools", Value::none());
    constants.emplace_back("documents", Value::none());
  });
}

ChatTemplate::ChatTemplate(ChatTemplate&& other) noexcept = default;
ChatTemplate& ChatTemplate::operator=(ChatTemplate&& other) noexcept = default;
ChatTemplate::~ChatTemplate() = default;

std::optional<ChatTemplate> ChatTemplate::load(const Path& model_folder, TemplateContext context) {
  std::error_code ignored;
  if (const Path file = model_folder / "chat_template.jinja"; exists(file, ignored)) {
    return ChatTemplate(read_file(file), file.string(), std::move(context));
  }
  const Path file = model_folder / "tokenizer_config.json";
  if (!exists(file, ignored)) return std::nullopt;
  const Json config = read_json(file);
  const auto entry = config.find("chat_template");
  if (entry == config.end() || entry->is_null()) return std::nullopt;
  const Json* source = default_template(*entry);
  if (source == nullptr || !source->is_string()) {
    throw InputError(
        "{}: chat_template is neither text nor a list with a template named \"default\". Save the "
        "one that you want as chat_template.jinja in the same folder",
        file.string());
  }
  return ChatTemplate(source->get<std::string>(), file.string() + ": chat_template",
                      std::move(context));
}

const std::string& ChatTemplate::source() const { return state_->source; }

std::string ChatTemplate::render(const Conversation& conversation,
                                 bool add_generation_prompt) const {
  return naming(state_->origin, [&] {
    const Value tools = to_value(conversation.tools);
    return state_->run(messages_of(conversation), tools, add_generation_prompt).text;
  });
}

RenderedChat ChatTemplate::render_for_training(const Conversation& conversation) const {
  return naming(state_->origin, [&] {
    const jinja::List messages = messages_of(conversation);
    const Value tools = to_value(conversation.tools);
    const RenderMessages run = [&](const jinja::List& some, bool add_generation_prompt) {
      return state_->run(some, tools, add_generation_prompt);
    };
    jinja::Output whole = run(messages, false);
    std::vector<Span> turns = find_assistant_turns(messages, whole, run);
    return RenderedChat{std::move(whole.text), std::move(turns)};
  });
}

}  // namespace ftune
