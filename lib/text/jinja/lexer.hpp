// A template's source as tokens, with whitespace already trimmed as `trim_blocks`, `lstrip_blocks`
// and the signs on a tag ask.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.hpp"

namespace ftune::jinja {

struct Token {
  enum class Type : std::uint8_t {
    text,
    symbol,  // An operator, a bracket, or one of {{ }} {% %}.
    name,
    literal,
    end,
  };

  Type type;
  std::string spelling;  // Of a symbol or a name.
  Value value;           // Of text or a literal.
  int line;
};

// The last token is the end.
std::vector<Token> tokenize(std::string_view source);

// Throws a Fault at `line`.
[[noreturn]] void fail(int line, std::string_view message);

}  // namespace ftune::jinja
