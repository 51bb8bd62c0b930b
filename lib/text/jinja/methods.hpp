// Python's methods of strings, dicts and lists, and the attributes of `loop`.
#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.hpp"

namespace ftune::jinja {

// The method, bound to `object`, or the attribute. As in transformers' sandbox, a method that would
// change a list or a dict is undefined.
std::optional<Value> find_member(const Value& object, std::string_view name);

// Calls a method that every string has.
Value call_string_method(const Value& text, std::string_view name, const Arguments& arguments = {});

}  // namespace ftune::jinja
