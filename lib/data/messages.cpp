#include "data/messages.hpp"

#include <cctype>
#include <deque>
#include <map>
#include <utility>

#include "data/json_text.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// ShareGPT's role for an assistant's turn that is nothing but calls.
constexpr std::string_view caller = "function_call";

Json& field(Json& object, const char* key, const std::string& place) {
  if (!object.is_object()) refuse(place, object, "an object");
  if (!object.contains(key)) throw InputError("{} has no \"{}\"; add it", place, key);
  return object[key];
}

bool has(const Json& object, const char* key) {
  return object.contains(key) && !object[key].is_null() && object[key] != Json("");
}

Json take(Json& object, const char* key) {
  Json value = object.contains(key) ? std::move(object[key]) : Json();
  object.erase(key);
  return value;
}

// Gives the message the key `ours`, if it has that in another letter case, or has `theirs`.
void respell(Json& message, const char* ours, const char* theirs) {
  if (message.contains(ours)) return;
  Json* value = find_loosely(message, ours);
  if (value == nullptr) value = find_loosely(message, theirs);
  if (value == nullptr) return;
  Json taken = std::move(*value);
  message.erase(theirs);
  message[ours] = std::move(taken);
}

std::string_view read_role(const Json& role, const std::string& place) {
  static const std::map<std::string, std::string_view> roles{
      {"system", "system"},     {"developer", "system"},    {"user", "user"},
      {"human", "user"},        {"assistant", "assistant"}, {"gpt", "assistant"},
      {"chatgpt", "assistant"}, {"model", "assistant"},     {"bot", "assistant"},
      {"ai", "assistant"},      {"function_call", caller},  {"tool_call", caller},
      {"tool", "tool"},         {"function", "tool"},       {"observation", "tool"},
      {"ipython", "tool"},      {"tool_response", "tool"},  {"function_response", "tool"}};
  std::string name(role.is_string() ? trim(role.get_ref<const std::string&>()) : "");
  for (char& letter : name) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  const auto found = roles.find(name);
  if (found == roles.end()) refuse(place + ".role", role, "system, user, assistant or tool");
  return found->second;
}

void read_function(Json& function, const std::string& place) {
  const Json& name = field(function, "name", place);
  if (!name.is_string() || name == Json("")) refuse(place + ".name", name, "a function's name");
  Json& arguments = field(function, "arguments", place);
  unquote(arguments, place + ".arguments");
  if (arguments.is_null()) arguments = Json::object();
  if (!arguments.is_object()) refuse(place + ".arguments", arguments, "an object");
}

void read_call(Json& call, const std::string& place) {
  if (call.contains("function")) {
    read_function(call["function"], place + ".function");
  } else {
    read_function(call, place);
    Json function{{"name", take(call, "name")}, {"arguments", take(call, "arguments")}};
    call["function"] = std::move(function);
  }
  if (!has(call, "type")) call["type"] = "function";
}

// Calls come under `tool_calls`, under the older `function_call`, or as a caller's content.
void read_calls(Json& message, bool is_caller, const std::string& place) {
  const char* key = is_caller ? "content" : "tool_calls";
  if (has(message, "function_call")) {
    if (has(message, key) && message[key] != Json::array()) {
      throw InputError("{} has both function_call and {}; keep one", place, key);
    }
    key = "function_call";
  }
  Json calls = take(message, key);
  // Some templates ask only whether the key is there.
  for (const char* other : {"tool_calls", "function_call"}) message.erase(other);
  if (calls.is_null() && !is_caller) return;

  const std::string where = fmt::format("{}.{}", place, key);
  unquote(calls, where);
  if (calls.empty() && !is_caller) return;
  if (!is_reply(message)) throw InputError("{} has {}, but isn't the assistant's", place, key);
  if (calls.is_object()) {
    read_call(calls, where);
    calls = Json::array({std::move(calls)});
  } else if (calls.is_array() && !calls.empty()) {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      read_call(calls[i], fmt::format("{}[{}]", where, i));
    }
  } else {
    refuse(where, calls, "a list of calls");
  }
  if (!has(message, "content")) message["content"] = "";
  message["tool_calls"] = std::move(calls);
}

bool is_list_of_parts(const Json& content) {
  if (!content.is_array() || content.empty()) return false;
  return content.front().contains("type") && content.front()["type"] == "text";
}

// Joins the text among `parts`, and adds their thinking to `reasoning`.
std::string join_parts(Json& parts, std::string& reasoning, const std::string& place) {
  std::string text;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    Json& part = parts[i];
    const std::string where = fmt::format("{}[{}]", place, i);
    if (part.is_string()) {
      text += take_text(part, where);
    } else if (const Json type = field(part, "type", where);
               type == "text" || type == "input_text" || type == "output_text") {
      text += take_text(field(part, "text", where), where + ".text");
    } else if (type == "thinking") {
      reasoning += take_text(field(part, "thinking", where), where + ".thinking");
    } else {
      refuse(where + ".type", type, "text or thinking: ftune trains on text alone");
    }
  }
  return text;
}

void read_text(Json& message, const std::string& place) {
  std::string reasoning;
  for (const char* key : {"thinking", "reasoning", "reasoning_content"}) {
    if (!message.contains(key)) continue;
    Json value = take(message, key);
    if (!value.is_null() && value != Json("")) reasoning = take_text(value, place + "." + key);
  }

  const bool is_result = message["role"] == "tool";
  if (is_result && !has(message, "content")) message["content"] = "";
  Json& content = field(message, "content", place);
  if (is_result && content.is_structured() && !is_list_of_parts(content)) {
    content = to_spaced_text(content);
  } else if (content.is_array()) {
    content = join_parts(content, reasoning, place + ".content");
  } else if (!content.is_string()) {
    content = take_text(content, place + ".content");
  }
  if (trim(reasoning).empty()) return;
  if (!is_reply(message)) throw InputError("{} has reasoning, but isn't the assistant's", place);
  message["reasoning_content"] = std::move(reasoning);
}

void read_message(Json& message, const std::string& place) {
  if (!message.is_object()) refuse(place, message, "an object");
  respell(message, "role", "from");
  respell(message, "content", "value");
  respell(message, "weight", "train");
  for (const char* key : {"tool_calls", "function_call", "tool_call_id", "reasoning_content",
                          "reasoning", "thinking"}) {
    respell(message, key, key);
  }
  const std::string_view role = read_role(field(message, "role", place), place);
  message["role"] = role == caller ? "assistant" : role;
  if (has(message, "weight")) {
    Json& weight = message["weight"];
    if (weight.is_boolean()) weight = weight.get<bool>() ? 1 : 0;
    if (weight == "0" || weight == "1") weight = weight == "1" ? 1 : 0;
    if (weight != 0 && weight != 1) refuse(place + ".weight", weight, "0 or 1");
  }
  read_calls(message, role == caller, place);
  read_text(message, place);
}

// A result with no id answers the first call that has had none. Ids have nine characters, on which
// Mistral's templates insist.
void pair_calls_with_results(Json& messages) {
  std::deque<Json> unanswered;
  int count = 0;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      unanswered.clear();
      for (Json& call : message["tool_calls"]) {
        if (!has(call, "id")) call["id"] = fmt::format("call_{:04}", count);
        ++count;
        unanswered.push_back(call["id"]);
      }
    } else if (!unanswered.empty() && message["role"] == "tool") {
      if (!has(message, "tool_call_id")) message["tool_call_id"] = unanswered.front();
      const auto answered = std::ranges::find(unanswered, message["tool_call_id"]);
      if (answered != unanswered.end()) unanswered.erase(answered);
    }
  }
}

}  // namespace

Json make_message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

bool is_reply(const Json& message) { return message["role"] == "assistant"; }

bool is_trained_on(const Json& message) {
  return is_reply(message) && (!message.contains("weight") || message["weight"] != 0);
}

Json read_messages(Json messages, const std::string& place) {
  if (!messages.is_array() || messages.empty()) refuse(place, messages, "a list of messages");
  for (std::size_t i = 0; i < messages.size(); ++i) {
    read_message(messages[i], fmt::format("{}[{}]", place, i));
  }
  pair_calls_with_results(messages);
  return messages;
}

Json read_tools(Json tools, const std::string& place) {
  unquote(tools, place);
  if (tools.is_null() || tools == Json::array()) return {};
  if (!tools.is_array()) refuse(place, tools, "a list");
  for (std::size_t i = 0; i < tools.size(); ++i) {
    const std::string where = fmt::format("{}[{}]", place, i);
    unquote(tools[i], where);
    if (!tools[i].is_object()) refuse(where, tools[i], "an object");
  }
  return tools;
}

void wrap_functions(Json& tools) {
  for (Json& tool : tools) {
    if (!tool.contains("function")) tool = Json{{"type", "function"}, {"function", tool}};
  }
}

}  // namespace ftune
