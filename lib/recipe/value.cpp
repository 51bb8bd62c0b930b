#include "recipe/value.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "recipe/scalars.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {

bool Value::is_null() const {
  if (!is_scalar() || quoted) return false;
  const std::string word = lower_case(text);
  return word.empty() || word == "~" || word == "null" || word == "none";
}

const Value* Value::find(std::string_view name) const {
  const auto entry = std::ranges::find(children, name, &Value::key);
  return is_map() && entry != children.end() ? &*entry : nullptr;
}

Value& Value::reach(std::string_view dotted, std::string_view where) {
  Value* value = this;
  for (const std::string& name : split_dotted(dotted)) {
    if (!value->is_map())
      *value = {.kind = Kind::map, .key = value->key, .place = std::string(where)};
    const auto found = std::ranges::find(value->children, name, &Value::key);
    value = found != value->children.end() ? &*found
                                           : &value->children.emplace_back(Value{.key = name});
  }
  return *value;
}

std::vector<std::string> split_dotted(std::string_view dotted) {
  std::vector<std::string> names{""};
  for (const char letter : dotted) {
    if (letter == '.') {
      names.emplace_back();
    } else {
      names.back() += letter;
    }
  }
  return names;
}

std::string shown(const Value& value) {
  constexpr std::size_t most_items = 8;
  constexpr std::size_t most_bytes = 80;
  if (value.is_blank() && value.written.empty()) return "empty";
  if (value.is_scalar()) {
    const std::string& text = value.as_written();
    if (text.size() <= most_bytes) return quote(text);
    std::size_t end = most_bytes;
    while (end > 0 && (text[end] & 0xc0) == 0x80) --end;  // Not within a character.
    return quote(text.substr(0, end) + "...");
  }
  std::vector<std::string> parts;
  for (const Value& child : value.children) {
    if (parts.size() == most_items) {
      parts.emplace_back("...");
      break;
    }
    parts.push_back(value.is_map() ? child.key + ": " + shown(child) : shown(child));
  }
  return value.is_map() ? fmt::format("{{{}}}", fmt::join(parts, ", "))
                        : fmt::format("[{}]", fmt::join(parts, ", "));
}

}  // namespace ftune::recipe
