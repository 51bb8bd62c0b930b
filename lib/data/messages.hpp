// Brings the parts of a conversation into OpenAI's form. What is in that form stays as written, key
// order included. `place` names the value in messages, as in "messages".
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "support/json.hpp"

namespace ftune {

// Where some data sets put more of a message's text, for the few templates that know the key.
inline constexpr std::array other_text_keys{"function_calls", "functions", "tool_plan", "refusal"};

Json make_message(std::string_view role, std::string_view content);
bool is_reply(const Json& message);
std::string_view content_of(const Json& message);

// A list of messages. Each has the role system, user, assistant or tool, and a string as content.
// `reasoning_content` is absent or holds text. `tool_calls` is absent or holds calls, each with an
// id, a type, and a function whose arguments are an object; results name the call that they answer.
// Calls are one message with the reply before them, and masks are as masks.hpp reads them.
Json read_messages(Json messages, const std::string& place);

// A list of tools, or null if there are none.
Json read_tools(Json tools, const std::string& place);

// A row's own arguments for the template, or null if there are none.
Json read_template_arguments(Json arguments, const std::string& place);

// Turns each bare function among `tools` into {"type": "function", "function": ...}.
void wrap_functions(Json& tools);

}  // namespace ftune
