// Brings the parts of a conversation into OpenAI's form. What is in that form stays as written, key
// order included. `place` names the value in messages, as in "messages".
#pragma once

#include <string>
#include <string_view>

#include "support/json.hpp"

namespace ftune {

Json make_message(std::string_view role, std::string_view content);
bool is_reply(const Json& message);
// Whether it is a reply whose `weight` isn't 0.
bool is_trained_on(const Json& message);

// A list of messages. Each has the role system, user, assistant or tool, and a string as content.
// `reasoning_content` is absent or holds text. `tool_calls` is absent or holds calls, each with an
// id, a type, and a function whose arguments are an object; results name the call that they answer.
Json read_messages(Json messages, const std::string& place);

// A list of tools, or null if there are none.
Json read_tools(Json tools, const std::string& place);

// Turns each bare function among `tools` into {"type": "function", "function": ...}.
void wrap_functions(Json& tools);

}  // namespace ftune
