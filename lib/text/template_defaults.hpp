// A run's system prompt and template arguments, as lines of Jinja before its chat template. Every
// program that renders the template then applies them, unless its caller gives others.
#pragma once

#include <string>
#include <string_view>

namespace ftune {

// `arguments` is a JSON object. With none, and an empty `system_prompt`, it may be `source` as it
// is. With `wants_parts`, messages' plain text is turned into the parts that the template reads.
std::string with_defaults(const std::string& source, const std::string& system_prompt,
                          const std::string& arguments, bool wants_parts = false);

// The `source` that `with_defaults` was given.
std::string_view without_defaults(std::string_view exported);

}  // namespace ftune
