#include "text/utf8.hpp"

#include <algorithm>
#include <bit>

namespace ftune::utf8 {
namespace {

struct Sequence {
  std::size_t size;
  bool valid;
};

// The character that `bytes` starts with, or as much of one as there is.
Sequence scan(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0x80) return {1, true};
  if (lead < 0xC2 || lead > 0xF4) return {1, false};

  // The second byte's range rules out overlong forms, surrogates and anything past U+10FFFF.
  unsigned char low = 0x80;
  unsigned char high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xF4) high = 0x8F;

  const std::size_t size = std::countl_one(lead);
  for (std::size_t index = 1; index < size; ++index) {
    if (index == bytes.size()) return {index, false};
    const auto byte = static_cast<unsigned char>(bytes[index]);
    if (byte < low || byte > high) return {index, false};
    low = 0x80;
    high = 0xBF;
  }
  return {size, true};
}

bool is_space(char32_t code) {
  constexpr std::u32string_view others = U" \x85\xA0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (code >= U'\t' && code <= U'\r') || (code >= 0x2000 && code <= 0x200A) ||
         std::ranges::find(others, code) != others.end();
}

}  // namespace

Character at(std::string_view text, std::size_t offset) {
  const auto lead = static_cast<unsigned char>(text[offset]);
  if (lead < 0x80) return {lead, 1};
  const std::size_t size = std::countl_one(lead);
  char32_t code = lead & (0x7FU >> size);
  for (const char byte : text.substr(offset + 1, size - 1)) code = code << 6 | (byte & 0x3F);
  return {code, size};
}

Character before(std::string_view text, std::size_t offset) {
  --offset;
  while ((text[offset] & 0xC0) == 0x80) --offset;
  return at(text, offset);
}

std::string encode(char32_t code) {
  if (code < 0x80) return {static_cast<char>(code)};
  const std::size_t size = 2 + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  std::string bytes(size, '\0');
  for (std::size_t index = size - 1; index > 0; --index, code >>= 6) {
    bytes[index] = static_cast<char>(0x80 | (code & 0x3F));
  }
  bytes.front() = static_cast<char>(0xFF00U >> size | code);
  return bytes;
}

std::optional<std::size_t> first_invalid(std::string_view bytes) {
  for (std::size_t offset = 0; offset < bytes.size();) {
    const Sequence sequence = scan(bytes.substr(offset));
    if (!sequence.valid) return offset;
    offset += sequence.size;
  }
  return std::nullopt;
}

std::string repair(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const Sequence sequence = scan(bytes);
    text += sequence.valid ? bytes.substr(0, sequence.size) : replacement;
    bytes.remove_prefix(sequence.size);
  }
  return text;
}

std::size_t leading_space(std::string_view text) {
  std::size_t end = 0;
  while (end < text.size() && is_space(at(text, end).code)) end += at(text, end).size;
  return end;
}

std::size_t trailing_space(std::string_view text) {
  std::size_t begin = text.size();
  while (begin > 0 && is_space(before(text, begin).code)) begin -= before(text, begin).size;
  return text.size() - begin;
}

}  // namespace ftune::utf8
