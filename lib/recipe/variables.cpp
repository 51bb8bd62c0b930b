#include "recipe/variables.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "support/error.hpp"

namespace ftune::recipe {
namespace {

constexpr std::string_view escaped = "$${";
constexpr std::string_view omegaconf = "oc.env:";  // ${oc.env:NAME,default}, as in Automodel.

// ${{ price }} is Jinja.
bool starts_with_variable(std::string_view text) {
  return text.starts_with("${") && !text.starts_with("${{");
}

std::string_view leading_name(std::string_view text) {
  return {text.begin(), std::ranges::find_if_not(text, [](unsigned char letter) {
            return std::isalnum(letter) != 0 || letter == '_';
          })};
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
  std::string_view inside = reference.substr(2, reference.size() - 3);
  const std::string_view before_default = inside.starts_with(omegaconf) ? "," : ":-";
  if (inside.starts_with(omegaconf)) inside.remove_prefix(omegaconf.size());
  const std::size_t separator = inside.find(before_default);
  const std::string name(inside.substr(0, separator));
  if (name.empty() || name != leading_name(name)) {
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

std::string expand_variables(std::string_view text, std::string_view place) {
  std::string expanded;
  while (!text.empty()) {
    std::size_t length = 1;
    if (text.starts_with(escaped)) {
      length = escaped.size();
      expanded += "${";
    } else if (starts_with_variable(text)) {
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
  std::string written;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (text.starts_with("${")) written += '$';
    written += text.front();
  }
  return written;
}

std::string unescape_variables(std::string_view text) {
  std::string literal;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (!text.starts_with(escaped)) literal += text.front();
  }
  return literal;
}

std::vector<std::string> variables_in(std::string_view text) {
  std::vector<std::string> names;
  for (; !text.empty(); text.remove_prefix(text.starts_with(escaped) ? escaped.size() : 1)) {
    if (!starts_with_variable(text)) continue;
    std::string_view inside = text.substr(2);
    if (inside.starts_with(omegaconf)) inside.remove_prefix(omegaconf.size());
    names.emplace_back(leading_name(inside));
  }
  return names;
}

Path expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? Path(home) / path.substr(2) : Path(path);
}

}  // namespace ftune::recipe
