#include "data/columns.hpp"

#include <fmt/ranges.h>

#include "data/json_text.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// A doubled brace becomes `braces` of them.
template <typename Replace>
std::string expand(std::string_view pattern, const Replace& replace, std::size_t braces = 1) {
  std::string text;
  while (!pattern.empty()) {
    const char letter = pattern.front();
    const bool is_brace = letter == '{' || letter == '}';
    if (!is_brace || pattern.substr(1).starts_with(letter)) {
      text.append(is_brace ? braces : 1, letter);
      pattern.remove_prefix(is_brace ? 2 : 1);
      continue;
    }
    const std::size_t end = pattern.find_first_of("{}", 1);
    if (letter == '}' || end == std::string_view::npos || pattern[end] == '{') {
      throw InputError("prompt_pattern has a {0} without its partner; write {0}{0} for a brace",
                       letter);
    }
    text += replace(std::string(trim(pattern.substr(1, end - 1))));
    pattern.remove_prefix(end + 1);
  }
  return text;
}

}  // namespace

std::string Columns::key(const std::string& column) const {
  return is_renamed(column) ? names_->at(column) : column;
}

bool Columns::has(const std::string& column) const {
  const Json* value = find_loosely(*row_, key(column));
  return value != nullptr && !value->is_null();
}

Json& Columns::operator[](const std::string& column) const { return at_key(key(column)); }

Json& Columns::list(const std::string& column) const {
  Json& value = (*this)[column];
  if (value.is_string() && trim(value.get_ref<const std::string&>()).starts_with('[')) {
    unquote(value, key(column));
  }
  return value;
}

std::string Columns::take_text(const std::string& column) const {
  Json& value = (*this)[column];
  if (value.is_null()) throw InputError("{} is empty; expected text", key(column));
  return ftune::take_text(value, key(column));
}

std::string Columns::take_text_if_any(const std::string& column) const {
  return has(column) ? take_text(column) : "";
}

std::string Columns::fill(std::string_view pattern) const {
  return expand(pattern, [&](const std::string& name) {
    const Json& value = at_key(name);
    if (value.is_string()) return value.get<std::string>();
    return value.is_null() ? std::string() : to_spaced_text(value);
  });
}

std::string Columns::list_keys() const {
  constexpr std::size_t most = 12;
  std::vector<std::string> keys;
  for (const auto& item : row_->items()) {
    if (keys.size() < most) keys.push_back(show(item.key()));
  }
  if (keys.empty()) return "no columns";
  return fmt::format("{}{}", fmt::join(keys, ", "), row_->size() > most ? " and more" : "");
}

Json& Columns::at_key(const std::string& key) const {
  Json* value = find_loosely(*row_, key);
  if (value == nullptr) throw InputError("the row has no \"{}\"; it has {}", key, list_keys());
  return *value;
}

std::vector<std::string> keys_in_pattern(std::string_view pattern) {
  std::vector<std::string> keys;
  expand(pattern, [&](const std::string& name) { return keys.emplace_back(name); });
  if (keys.empty()) {
    throw InputError("prompt_pattern names no column; put one in braces, as in \"Spam? {{text}}\"");
  }
  return keys;
}

std::set<std::string> fields_of(std::string_view pattern) {
  std::set<std::string> fields;
  for (const std::string& key : keys_in_pattern(pattern)) fields.insert(lower_case(key));
  return fields;
}

std::string with_field(std::string_view pattern, std::string_view key) {
  return expand(pattern, [&](const std::string&) { return fmt::format("{{{}}}", key); }, 2);
}

}  // namespace ftune
