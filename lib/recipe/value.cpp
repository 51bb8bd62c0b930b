#include "recipe/value.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include <fmt/ranges.h>

#include "recipe/scalars.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {
namespace {

bool is_variable_name(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  });
}

// The length of the `${...}` that `text` starts with, whose default may hold others; 0 if unclosed.
std::size_t reference_length(std::string_view text) {
  int depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '{') ++depth;
    if (text[i] == '}' && --depth == 0) return i + 1;
  }
  return 0;
}

std::string look_up(std::string_view reference, std::string_view place) {
  constexpr std::string_view omegaconf = "oc.env:";  // ${oc.env:NAME,default}, as in Automodel.
  std::string_view inside = reference.substr(2, reference.size() - 3);
  const std::string_view before_default = inside.starts_with(omegaconf) ? "," : ":-";
  if (inside.starts_with(omegaconf)) inside.remove_prefix(omegaconf.size());
  const std::size_t separator = inside.find(before_default);
  const std::string name(inside.substr(0, separator));
  if (!is_variable_name(name)) {
    throw InputError(
        "{}: {} is not a variable; expected ${{NAME}} or ${{NAME:-default}}, or $${{ for a "
        "literal ${{",
        place, reference);
  }
  const char* found = std::getenv(name.c_str());
  if (separator != std::string_view::npos && (found == nullptr || *found == '\0')) {
    return expand_variables(inside.substr(separator + before_default.size()), place);
  }
  if (found == nullptr) {
    throw InputError("{}: the variable {} is not set; set it, or write ${{{}:-default}}", place,
                     name, name);
  }
  return found;
}

}  // namespace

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
  if (value.is_blank()) return "empty";
  if (value.is_scalar()) {
    if (value.text.size() <= most_bytes) return quote(value.text);
    std::size_t end = most_bytes;
    while (end > 0 && (value.text[end] & 0xc0) == 0x80) --end;  // Not within a character.
    return quote(value.text.substr(0, end) + "...");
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

std::string expand_variables(std::string_view text, std::string_view place) {
  std::string expanded;
  while (!text.empty()) {
    std::size_t length = 1;
    if (text.starts_with("$${")) {
      length = 3;
      expanded += "${";
    } else if (text.starts_with("${") && !text.starts_with("${{")) {  // ${{ price }} is Jinja.
      length = reference_length(text);
      if (length == 0) {
        throw InputError("{}: a ${{ is never closed; close it, or write $${{ for a literal one",
                         place);
      }
      expanded += look_up(text.substr(0, length), place);
    } else {
      expanded += text.front();
    }
    text.remove_prefix(length);
  }
  return expanded;
}

std::string escape_variables(std::string_view text) {
  std::string escaped;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (text.starts_with("${")) escaped += '$';
    escaped += text.front();
  }
  return escaped;
}

}  // namespace ftune::recipe
