#include "text/tokenizer/byte_spelling.hpp"

#include <array>
#include <charconv>

#include "text/utf8.hpp"

namespace ftune::tokenization {
namespace {

// Visible Latin-1 characters stand for themselves, and the other 68 bytes for U+0100 onwards.
struct Alphabet {
  std::array<std::string, 256> characters;
  std::array<std::optional<char>, 256 + 68> bytes;

  Alphabet() {
    char32_t next = 0x100;
    for (char32_t byte = 0; byte < characters.size(); ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      const char32_t code = visible ? byte : next++;
      characters[byte] = utf8::encode(code);
      bytes[code] = static_cast<char>(byte);
    }
  }
};

const Alphabet& alphabet() {
  static const Alphabet table;
  return table;
}

}  // namespace

std::string_view byte_level_character(char byte) {
  return alphabet().characters[static_cast<unsigned char>(byte)];
}

std::optional<std::string> byte_level_bytes(std::string_view token) {
  std::string bytes;
  for (std::size_t offset = 0; offset < token.size();) {
    const auto [code, size] = utf8::at(token, offset);
    const auto byte = code < alphabet().bytes.size() ? alphabet().bytes[code] : std::nullopt;
    if (!byte) return std::nullopt;
    bytes += *byte;
    offset += size;
  }
  return bytes;
}

std::string fallback_token(char byte) {
  constexpr std::string_view digits = "0123456789ABCDEF";
  return {'<', '0', 'x', digits[byte >> 4 & 0xF], digits[byte & 0xF], '>'};
}

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace ftune::tokenization
