#include "text/jinja/characters.hpp"

#include <algorithm>
#include <array>

#include <utf8proc.h>

namespace ftune::jinja {
namespace {

constexpr std::size_t longest_character = 4;
constexpr std::int32_t replacement_character = 0xFFFD;

bool continues(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

utf8proc_category_t category(std::string_view character) {
  return utf8proc_category(decode(character));
}

}  // namespace

std::string_view first_character(std::string_view text) {
  std::size_t size = 1;
  while (size < std::min(text.size(), longest_character) && continues(text[size])) ++size;
  return text.substr(0, size);
}

std::string_view last_character(std::string_view text) {
  if (text.empty()) return text;
  std::size_t start = text.size() - 1;
  while (start > 0 && text.size() - start < longest_character && continues(text[start])) --start;
  return text.substr(start);
}

std::vector<std::string_view> characters(std::string_view text) {
  std::vector<std::string_view> result;
  for (; !text.empty(); text.remove_prefix(result.back().size())) {
    result.push_back(first_character(text));
  }
  return result;
}

std::size_t count_characters(std::string_view text) {
  std::size_t count = 0;
  for (; !text.empty(); text.remove_prefix(first_character(text).size())) ++count;
  return count;
}

std::int32_t decode(std::string_view character) {
  std::int32_t code_point = -1;
  utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(character.data()),
                   static_cast<utf8proc_ssize_t>(character.size()), &code_point);
  return code_point < 0 ? replacement_character : code_point;
}

std::string encode(std::int32_t code_point) {
  std::array<utf8proc_uint8_t, longest_character> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data())};
}

bool is_space(std::string_view character) {
  const utf8proc_property_t* property = utf8proc_get_property(decode(character));
  return property->category == UTF8PROC_CATEGORY_ZS ||
         property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         property->bidi_class == UTF8PROC_BIDI_CLASS_B ||
         property->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool is_letter(std::string_view character) {
  const utf8proc_category_t found = category(character);
  return found >= UTF8PROC_CATEGORY_LU && found <= UTF8PROC_CATEGORY_LO;
}

bool is_digit(std::string_view character) { return category(character) == UTF8PROC_CATEGORY_ND; }

bool is_printable(std::string_view character) {
  // Separators and controls are the categories from ZS on.
  const utf8proc_category_t found = category(character);
  return character == " " || (found != UTF8PROC_CATEGORY_CN && found < UTF8PROC_CATEGORY_ZS);
}

std::string_view strip_start(std::string_view text) {
  while (!text.empty() && is_space(first_character(text))) {
    text.remove_prefix(first_character(text).size());
  }
  return text;
}

std::string_view strip_end(std::string_view text) {
  while (!text.empty() && is_space(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  return text;
}

std::string to_lower(std::string_view text) {
  std::string result;
  for (const std::string_view character : characters(text)) {
    result += character == "İ" ? "i\u0307" : encode(utf8proc_tolower(decode(character)));
  }
  return result;
}

std::string to_upper(std::string_view text) {
  std::string result;
  for (const std::string_view character : characters(text)) {
    result += character == "ß" ? "SS" : encode(utf8proc_toupper(decode(character)));
  }
  return result;
}

std::string capitalize(std::string_view text) {
  const std::string_view first = first_character(text);
  return to_upper(first) + to_lower(text.substr(first.size()));
}

}  // namespace ftune::jinja
