// JSON as users write it, and as messages show it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/json.hpp"

namespace ftune {

// Beyond the grammar, it refuses a key given twice, which would lose a value without a word, and
// nesting or objects so large that whatever walks them would overflow its stack or crawl.
Json parse_strictly(std::string_view text);

// Parses a string that stands for a list or an object, as in a table's cell; an empty one becomes
// null. Any other value stays. `place` names it in messages.
void unquote(Json& value, const std::string& place);

// On one line, with the blanks that Python and templates' `tojson` put after commas and colons.
std::string to_spaced_text(const Json& value);

// The object's entry called `key`, if need be in another letter case or with blanks around it.
Json* find_loosely(Json& object, std::string_view key);

// The object's entry called `key`. Throws InputError if it has none, or is no object.
Json& field(Json& object, const char* key, const std::string& place);

// The words of a key such as "loss_mask" or "lossMask", in lower case.
std::vector<std::string> words_of(std::string_view key);

// Whether it is null, or an empty string, list or object.
bool is_blank(const Json& value);

// For true, false, 1 or 0, also as a table's cell spells them.
std::optional<bool> as_flag(const Json& value);

// A string, or a number or boolean as it is spelled. Throws InputError for anything else.
std::string take_text(Json& value, const std::string& place);

// A value as a message shows it: `"bot2"`, `12`, `null`, `a list`.
std::string show(const Json& value);

// Throws InputError: `place` is `value`, and should be what `expected` says.
[[noreturn]] void refuse(const std::string& place, const Json& value, std::string_view expected);

}  // namespace ftune
