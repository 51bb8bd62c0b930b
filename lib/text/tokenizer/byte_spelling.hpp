// The two ways in which vocabularies spell raw bytes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ftune::tokenization {

// Byte-level BPE has one visible character for each byte: a space is "Ġ".
std::string_view byte_level_character(char byte);
// The bytes that `token` spells, unless it has a character outside that alphabet.
std::optional<std::string> byte_level_bytes(std::string_view token);

// Byte fallback has one token for each byte: a space is "<0x20>".
std::string fallback_token(char byte);
std::optional<char> fallback_byte(std::string_view token);

}  // namespace ftune::tokenization
