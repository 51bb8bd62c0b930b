// Which messages are one turn of the assistant's. They come from `read_messages`, and functions
// throw InputError for those that belong together and can't be joined.
#pragma once

#include <cstddef>

#include "support/json.hpp"

namespace ftune {

// A call joins the reply before it. As a turn of its own, it would teach the model to stop first.
void join_calls(Json& messages);

// Whether a prompt's last message is a reply that the model is to continue.
bool is_begun_reply(const Json& message);

// Adds `completion` to `prompt`, whose last message it continues if that is a begun reply. Returns
// how many of the messages are wholly the prompt's.
std::size_t append_completion(Json& prompt, Json completion);

}  // namespace ftune
