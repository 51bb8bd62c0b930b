// Reads the values that a model writes as a call's arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune::tools {

// Its message is for the model, so it quotes nothing of the text.
class Malformed : public Error {
 public:
  using Error::Error;
};

enum class Notation : std::uint8_t {
  json,    // Strictly, since that is what a server will take from the trained model.
  python,  // Python's literals, or JSON's.
  gemma,   // Bare keys, and strings between two <|"|>, with no escapes.
};

// A place in a text. Methods skip blanks first, and throw Malformed for what they don't expect.
class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  std::string_view rest() const { return rest_; }
  void skip(std::size_t bytes) { rest_.remove_prefix(bytes); }

  bool is_at(std::string_view word);
  bool take(std::string_view word);
  void expect(std::string_view word);
  // Letters, digits, underscores, dots and dashes.
  std::string name();
  Json value(Notation notation) { return nested(notation, 0); }

 private:
  Json nested(Notation notation, int depth);
  Json items(Notation notation, int depth, std::string_view closing);
  std::string key(Notation notation, int depth);
  std::string json_string();
  std::string python_string();
  Json scalar(Notation notation);

  std::string_view rest_;
};

}  // namespace ftune::tools
