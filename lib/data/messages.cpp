#include "data/messages.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "data/json_text.hpp"
#include "data/masks.hpp"
#include "data/pictures/marks.hpp"
#include "data/turns.hpp"
#include "data/unread.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// ShareGPT's role for an assistant's turn that is nothing but calls.
constexpr std::string_view caller = "function_call";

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
      {"ipython", "tool"},      {"tool_response", "tool"},  {"function_response", "tool"},
      {"environment", "tool"}};
  const auto found =
      roles.find(role.is_string() ? lower_case(trim(role.get_ref<const std::string&>())) : "");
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

// A tool's result may be any JSON, so only a type that parts have makes it a list of them.
bool is_list_of_parts(const Json& content) {
  return content.is_array() && std::ranges::any_of(content, [](const Json& part) {
           if (!part.contains("type") || !part["type"].is_string()) return false;
           const auto& type = part["type"].get_ref<const std::string&>();
           return (type == "text" && part.contains("text")) || names_media(type);
         });
}

// Adds `text` to the message's `key`, as context unless it `is_learnt`.
void append(Json& message, const char* key, const std::string& text, bool is_learnt) {
  if (!message.contains(key)) message[key] = "";
  const std::size_t begin = message[key].get_ref<std::string&>().size();
  message[key].get_ref<std::string&>() += text;
  if (!is_learnt) mask(message, key, {begin, begin + text.size()});
}

// Adds the text and pictures among `parts` to the message's `key`, and their thinking to its
// reasoning.
void join_parts(Json parts, Json& message, const char* key, const std::string& place) {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    Json& part = parts[i];
    const std::string where = fmt::format("{}[{}]", place, i);
    if (part.is_string()) part = Json{{"type", "text"}, {"text", part}};
    const Json type = field(part, "type", where);
    if (is_picture_part(part) && std::string_view(key) == "content") {
      append(message, key, mark_of_part(part), /*is_learnt=*/true);
      continue;
    }
    const bool is_thought = type == "thinking";
    if (!is_thought && type != "text" && type != "input_text" && type != "output_text") {
      refuse(where + ".type", type, "text, thinking or image: ftune trains on no video or audio");
    }
    const char* own = is_thought ? "thinking" : "text";
    append(message, is_thought ? "reasoning_content" : key,
           take_text(field(part, own, where), where + "." + own), read_is_learnt(part, where));
  }
}

void read_reasoning(Json& message, const std::string& place) {
  Json reasoning;
  std::string where;
  for (const char* key : {"thought", "thinking", "reasoning", "reasoning_content"}) {
    Json value = take(message, key);
    if (is_blank(value)) continue;
    if (!reasoning.is_null() && reasoning != value) {
      throw InputError("{} and {}.{} differ; keep one", where, place, key);
    }
    reasoning = std::move(value);
    where = place + "." + key;
  }
  if (reasoning.is_array()) {
    join_parts(std::move(reasoning), message, "reasoning_content", where);
  } else if (!reasoning.is_null()) {
    message["reasoning_content"] = take_text(reasoning, where);
  }
}

void read_text(Json& message, const std::string& place) {
  read_reasoning(message, place);
  const bool is_result = message["role"] == "tool";
  bool needs_content = !is_result;
  for (const char* key : other_text_keys) {
    if (!message.contains(key) || is_blank(message[key])) continue;
    if (!message[key].is_string()) message[key] = to_spaced_text(message[key]);
    needs_content = false;
  }
  if (!needs_content && !has(message, "content")) message["content"] = "";
  Json& content = field(message, "content", place);
  if (is_result && content.is_structured() && !is_list_of_parts(content)) {
    content = to_spaced_text(content);
  } else if (content.is_array()) {
    join_parts(std::exchange(content, ""), message, "content", place + ".content");
  } else if (!content.is_string()) {
    content = take_text(content, place + ".content");
  }
  if (!message.contains("reasoning_content")) return;
  if (!is_reply(message)) throw InputError("{} has reasoning, but isn't the assistant's", place);
  if (is_blank(message["reasoning_content"])) message.erase("reasoning_content");
}

void read_message(Json& message, const std::string& place) {
  if (!message.is_object()) refuse(place, message, "an object");
  respell(message, "role", "from");
  respell(message, "content", "value");
  for (const char* key : {"tool_calls", "function_call", "tool_call_id", "reasoning_content",
                          "reasoning", "thinking"}) {
    respell(message, key, key);
  }
  const std::string_view role = read_role(field(message, "role", place), place);
  message["role"] = role == caller ? "assistant" : role;
  for (const auto& [key, value] : message.get_ref<const Json::object_t&>()) {
    if (names_media(key) && !is_blank(value)) {
      throw InputError(
          "{} has {}. Give a picture as a part of its content; ftune trains on no video or audio",
          place, show(key));
    }
  }
  if (!read_is_learnt(message, place)) message["weight"] = 0;
  read_calls(message, role == caller, place);
  read_text(message, place);
  read_masks(message, place);
}

// Gemma keeps results inside the reply that called for them, and then the answer to them.
void add_with_results(Json& messages, Json reply, const std::string& place) {
  Json results = take(reply, "tool_responses");
  if (!results.is_array()) refuse(place, results, "a list");
  Json answer = reply;
  for (const char* key : {"tool_calls", "reasoning_content"}) answer.erase(key);
  if (has_masked_bytes(reply))
    throw InputError("{} can't go with a mask on a part; remove one", place);
  reply["content"] = "";
  messages.push_back(std::move(reply));
  for (Json& result : results) {
    const Json& response = field(result, "response", "an item of " + place);
    messages.push_back(make_message(
        "tool", response.is_string() ? response.get<std::string>() : to_spaced_text(response)));
    if (has(result, "name")) messages.back()["name"] = result["name"];
  }
  if (has(answer, "content")) messages.push_back(std::move(answer));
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

std::string_view content_of(const Json& message) {
  return message["content"].get_ref<const std::string&>();
}

Json read_messages(Json messages, const std::string& place) {
  if (!messages.is_array() || messages.empty()) refuse(place, messages, "a list of messages");
  Json read = Json::array();
  for (std::size_t i = 0; i < messages.size(); ++i) {
    Json& message = messages[i];
    const std::string where = fmt::format("{}[{}]", place, i);
    read_message(message, where);
    if (message.contains("tool_responses") && !is_blank(message["tool_responses"])) {
      add_with_results(read, std::move(message), where + ".tool_responses");
    } else {
      read.push_back(std::move(message));
    }
  }
  join_calls(read);
  pair_calls_with_results(read);
  return read;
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

Json read_template_arguments(Json arguments, const std::string& place) {
  unquote(arguments, place);
  if (!arguments.is_null() && !arguments.is_object()) refuse(place, arguments, "an object");
  Json given;
  for (const auto& item : arguments.items()) {
    if (item.key() == "messages" || item.key() == "add_generation_prompt") {
      throw InputError("{} has \"{}\", which ftune sets itself; remove it", place, item.key());
    }
    // A table gives each row the keys of all the others, as nulls.
    if (!item.value().is_null()) given[item.key()] = item.value();
  }
  return given;
}

void wrap_functions(Json& tools) {
  for (Json& tool : tools) {
    if (!tool.contains("function")) tool = Json{{"type", "function"}, {"function", tool}};
  }
}

}  // namespace ftune
