// Values as text, spelled as Python spells them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.hpp"

namespace ftune::jinja {

std::string str(const Value& value);
std::string repr(const Value& value);

// The arguments of Python's json.dumps.
struct JsonStyle {
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool ensure_ascii = false;
  bool sort_keys = false;
};

std::string to_json(const Value& value, const JsonStyle& style);

// Markup in which HTML's special characters are spelled out, unless `value` already is markup.
Value escape_html(const Value& value);

// `pattern % values`, with the conversions s, r, d, i, f and a precision.
std::string format_percent(std::string_view pattern, const Value& values);
// `pattern.format(...)`, with fields that are empty, numbered or named, and have no format spec.
std::string format_braces(std::string_view pattern, const Arguments& arguments);

}  // namespace ftune::jinja
