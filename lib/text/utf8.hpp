// UTF-8. Only `first_invalid` and `repair` accept text that may be invalid.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace ftune::utf8 {

inline constexpr std::string_view replacement = "\uFFFD";

struct Character {
  char32_t code;
  std::size_t size;  // In bytes.
};

// The character that starts at `offset`, and the one that ends there.
Character at(std::string_view text, std::size_t offset);
Character before(std::string_view text, std::size_t offset);

std::string encode(char32_t code);

// The offset of the first byte that belongs to no character.
std::optional<std::size_t> first_invalid(std::string_view bytes);

// `bytes` with one U+FFFD for each stray byte or unfinished character, as Unicode recommends.
std::string repair(std::string_view bytes);

// How many bytes of Unicode's White_Space `text` starts with, and ends with.
std::size_t leading_space(std::string_view text);
std::size_t trailing_space(std::string_view text);

}  // namespace ftune::utf8
