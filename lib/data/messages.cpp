#include "data/messages.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "data/jsonl.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

Json& field(Json& object, const char* key, const std::string& place) {
  if (!object.is_object()) refuse(place, object, "an object");
  if (!object.contains(key)) throw InputError("{} has no \"{}\"; add it", place, key);
  return object[key];
}

bool has(const Json& object, const char* key) {
  return object.contains(key) && !object[key].is_null();
}

// OpenAI's format holds a call's arguments as JSON in a string, which templates would quote again.
void unquote(Json& value, const std::string& place) {
  if (!value.is_string()) return;
  const auto& text = value.get_ref<const std::string&>();
  try {
    value = text.empty() ? Json() : parse_strictly(text);
  } catch (const InputError& error) {
    throw InputError("{} should hold JSON: {}", place, error.what());
  }
}

void read_call(Json& call, std::string place) {
  const bool wrapped = call.contains("function");
  if (wrapped) place += ".function";
  Json& function = wrapped ? call["function"] : call;

  const Json& name = field(function, "name", place);
  if (!name.is_string()) refuse(place + ".name", name, "a string");

  Json& arguments = field(function, "arguments", place);
  unquote(arguments, place + ".arguments");
  if (arguments.is_null()) arguments = Json::object();
  if (!arguments.is_object()) refuse(place + ".arguments", arguments, "an object");
}

void read_calls(Json& message, const std::string& place) {
  if (!has(message, "tool_calls") || message["tool_calls"] == Json::array()) {
    message.erase("tool_calls");  // Some templates ask only whether the key is there.
    return;
  }
  if (!is_reply(message)) throw InputError("{} has tool_calls, but isn't the assistant's", place);
  if (!has(message, "content")) message["content"] = "";
  Json& calls = message["tool_calls"];
  if (!calls.is_array()) refuse(place + ".tool_calls", calls, "a list");
  for (std::size_t i = 0; i < calls.size(); ++i) {
    read_call(calls[i], fmt::format("{}.tool_calls[{}]", place, i));
  }
}

void read_message(Json& message, const std::string& place) {
  constexpr std::array<std::string_view, 4> roles{"system", "user", "assistant", "tool"};
  const Json& role = field(message, "role", place);
  if (!role.is_string() || std::ranges::count(roles, role.get<std::string>()) == 0) {
    refuse(place + ".role", role, "system, user, assistant or tool");
  }

  // Templates pass over these two, which would train on something other than the row means.
  if (has(message, "function_call")) {
    throw InputError("{}.function_call is not supported; write it as tool_calls", place);
  }
  if (has(message, "weight") && message["weight"] != 1) {
    throw InputError("{}.weight is not supported; remove it, and choose turns with train_on",
                     place);
  }

  read_calls(message, place);
  const Json& content = field(message, "content", place);
  if (!content.is_string()) refuse(place + ".content", content, "a string");
}

}  // namespace

Json make_message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

bool is_reply(const Json& message) { return message["role"] == "assistant"; }

Json read_messages(Json messages, const std::string& place) {
  if (!messages.is_array() || messages.empty()) refuse(place, messages, "a list of messages");
  for (std::size_t i = 0; i < messages.size(); ++i) {
    read_message(messages[i], fmt::format("{}[{}]", place, i));
  }
  return messages;
}

Json read_tools(Json tools, const std::string& place) {
  unquote(tools, place);
  if (tools.is_null() || tools == Json::array()) return {};
  if (!tools.is_array()) refuse(place, tools, "a list");
  for (std::size_t i = 0; i < tools.size(); ++i) {
    if (!tools[i].is_object()) refuse(fmt::format("{}[{}]", place, i), tools[i], "an object");
  }
  return tools;
}

const std::string& function_name(const Json& call) {
  const Json& function = call.contains("function") ? call["function"] : call;
  return function["name"].get_ref<const std::string&>();
}

void refuse(const std::string& place, const Json& value, std::string_view expected) {
  throw InputError("{} is {}; expected {}", place, show(value), expected);
}

}  // namespace ftune
