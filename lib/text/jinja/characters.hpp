// UTF-8 text as Python sees it: a sequence of code points. A stray byte counts as one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ftune::jinja {

std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);
std::vector<std::string_view> characters(std::string_view text);
std::size_t count_characters(std::string_view text);

std::int32_t decode(std::string_view character);
std::string encode(std::int32_t code_point);

bool is_space(std::string_view character);
bool is_letter(std::string_view character);
bool is_digit(std::string_view character);
bool is_printable(std::string_view character);

// Without whitespace at the start, the end, or both.
std::string_view strip_start(std::string_view text);
std::string_view strip_end(std::string_view text);
inline std::string_view strip(std::string_view text) { return strip_end(strip_start(text)); }

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);
// The first character in upper case and the rest in lower.
std::string capitalize(std::string_view text);

}  // namespace ftune::jinja
