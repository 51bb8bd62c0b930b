#include "text/chat_template.hpp"

#include <cstdint>
#include <filesystem>
#include <utility>

#include "support/error.hpp"
#include "text/jinja/evaluator.hpp"
#include "text/jinja/parser.hpp"
#include "text/last_reply.hpp"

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

// Their names point into `arguments`.
jinja::Variables variables_of(const Json& arguments) {
  jinja::Variables variables;
  if (arguments.is_null()) return variables;
  if (!arguments.is_object()) throw Fault("the template's arguments must map names to values");
  for (const auto& [name, value] : arguments.get_ref<const Json::object_t&>()) {
    variables.emplace_back(name, to_value(value));
  }
  return variables;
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

  // Runs the template on any messages, with all else as `conversation` has it.
  RenderMessages runner(const Conversation& conversation) const {
    jinja::Variables given = variables_of(conversation.arguments);
    if (!conversation.tools.is_null()) {
      given.emplace(given.begin(), "tools", to_value(conversation.tools));
    }
    given.insert(given.end(), constants.begin(), constants.end());
    return [this, given = std::move(given)](const jinja::List& messages, bool prompt) {
      jinja::Variables variables{{"messages", messages}, {"add_generation_prompt", prompt}};
      variables.insert(variables.end(), given.begin(), given.end());
      return jinja::evaluate(body, std::move(variables), context.now);
    };
  }
};

ChatTemplate::ChatTemplate(std::string source, std::string origin, TemplateContext context)
    : state_(new State{std::move(source), std::move(origin), std::move(context)}) {
  naming(state_->origin, [&] {
    state_->body = jinja::parse(state_->source);
    jinja::Variables& constants = state_->constants;
    constants = variables_of(state_->context.arguments);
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

const Json& ChatTemplate::arguments() const { return state_->context.arguments; }

std::string ChatTemplate::render(const Conversation& conversation,
                                 bool add_generation_prompt) const {
  return naming(state_->origin, [&] {
    return state_->runner(conversation)(messages_of(conversation), add_generation_prompt).text;
  });
}

RenderedReply ChatTemplate::render_last_reply(const Conversation& conversation) const {
  return naming(state_->origin, [&] {
    const jinja::List messages = messages_of(conversation);
    const RenderMessages run = state_->runner(conversation);
    jinja::Output whole = run(messages, false);
    LastReply reply = find_last_reply(messages, whole, run);
    return RenderedReply{std::move(whole.text), reply.turn, std::move(reply.prompt)};
  });
}

}  // namespace ftune
