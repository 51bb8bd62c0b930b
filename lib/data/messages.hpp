// Checks the parts of a conversation. They stay as written, key order included, but for the few
// spellings that templates would otherwise render in different ways. `place` names the value in
// messages, as in "messages".
#pragma once

#include <string>
#include <string_view>

#include "support/json.hpp"

namespace ftune {

Json make_message(std::string_view role, std::string_view content);
bool is_reply(const Json& message);

// A list of messages. Each has a known role and a string as content; `tool_calls` is absent or
// holds calls, each with an object as arguments.
Json read_messages(Json messages, const std::string& place);

// A list of tools, or null if there are none.
Json read_tools(Json tools, const std::string& place);

// The name of the function in a tool call that `read_messages` gave.
const std::string& function_name(const Json& call);

// Throws InputError: `place` is `value`, and should be what `expected` says.
[[noreturn]] void refuse(const std::string& place, const Json& value, std::string_view expected);

}  // namespace ftune
