#include "tools/literals.hpp"

#include <algorithm>
#include <charconv>

#include "text/utf8.hpp"

namespace ftune::tools {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;
constexpr std::string_view gemma_quote = "<|\"|>";
constexpr int deepest = 64;

bool is_in_name(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
         static_cast<unsigned char>(letter) >= 0x80 ||
         std::string_view("_.-").find(letter) != nowhere;
}

// The size of the string that `text` starts with, both quotes included.
std::size_t quoted_size(std::string_view text, std::string_view quote) {
  for (std::size_t at = quote.size(); at < text.size(); at += text[at] == '\\' ? 2 : 1) {
    if (text.substr(at).starts_with(quote)) return at + quote.size();
  }
  throw Malformed("a string is not closed");
}

// Takes what follows a backslash off `rest`, and gives what the two stand for.
std::string unescaped(std::string_view& rest) {
  constexpr std::string_view letters = "abfnrtv\\'\"";
  constexpr std::string_view meanings = "\a\b\f\n\r\t\v\\'\"";
  const char letter = rest.front();
  if (const std::size_t found = letters.find(letter); found != nowhere || letter == '\n') {
    rest.remove_prefix(1);
    return letter == '\n' ? "" : std::string(1, meanings[found]);
  }
  const std::size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
  if (digits == 0) return "\\";
  std::uint32_t code = 0;
  const std::string_view number = rest.substr(1, digits);
  const char* const end = std::from_chars(number.begin(), number.end(), code, 16).ptr;
  if (end != number.begin() + digits || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
    throw Malformed("a string has an invalid escape");
  rest.remove_prefix(1 + digits);
  return utf8::encode(code);
}

}  // namespace

bool Reader::is_at(std::string_view word) {
  skip(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  return rest_.starts_with(word);
}

bool Reader::take(std::string_view word) {
  const bool is_there = is_at(word);
  if (is_there) skip(word.size());
  return is_there;
}

void Reader::expect(std::string_view word) {
  if (!take(word)) throw Malformed("expected {}", word);
}

std::string Reader::name() {
  take("");
  std::string found(rest_.begin(), std::ranges::find_if_not(rest_, is_in_name));
  if (found.empty()) throw Malformed("expected a name");
  skip(found.size());
  return found;
}

Json Reader::nested(Notation notation, int depth) {
  if (depth > deepest) throw Malformed("a value is nested too deeply");
  if (take("{")) return items(notation, depth + 1, "}");
  if (take("[")) return items(notation, depth + 1, "]");
  if (notation == Notation::python && take("(")) return items(notation, depth + 1, ")");
  if (notation == Notation::python && (is_at("'") || is_at("\""))) return python_string();
  if (is_at("\"")) return json_string();
  if (notation != Notation::gemma || !take(gemma_quote)) return scalar(notation);
  const std::size_t end = rest_.find(gemma_quote);
  if (end == nowhere) throw Malformed("a string is not closed");
  const std::string_view text = rest_.substr(0, end);
  skip(end + gemma_quote.size());
  return text;
}

Json Reader::items(Notation notation, int depth, std::string_view closing) {
  Json all = closing == "}" ? Json::object() : Json::array();
  if (take(closing)) return all;
  do {
    if (notation == Notation::python && is_at(closing)) break;
    if (all.is_array()) {
      all.push_back(nested(notation, depth));
      continue;
    }
    const std::string entry = key(notation, depth);
    expect(":");
    all[entry] = nested(notation, depth);
  } while (take(","));
  expect(closing);
  return all;
}

std::string Reader::key(Notation notation, int depth) {
  if (notation == Notation::gemma && !is_at(gemma_quote) && !is_at("\"")) {
    std::string bare(rest_.substr(0, rest_.find_first_of(":{}<")));
    skip(bare.size());
    return bare;
  }
  const Json found = nested(notation, depth);
  if (!found.is_string()) throw Malformed("expected a string as a key");
  return found;
}

std::string Reader::json_string() {
  const std::size_t size = quoted_size(rest_, "\"");
  const Json text = Json::parse(rest_.substr(0, size), nullptr, /*allow_exceptions=*/false);
  if (!text.is_string()) throw Malformed("a string has an invalid escape, or a raw line break");
  skip(size);
  return text;
}

std::string Reader::python_string() {
  const std::string triple(3, rest_.front());
  const std::string_view quote = rest_.substr(0, rest_.starts_with(triple) ? 3 : 1);
  const std::size_t size = quoted_size(rest_, quote);
  // JSON writes a character beyond 16 bits as two escapes.
  if (quote == "\"" && Json::accept(rest_.substr(0, size))) return json_string();
  std::string_view inner = rest_.substr(quote.size(), size - 2 * quote.size());
  skip(size);
  std::string text;
  while (!inner.empty()) {
    const char letter = inner.front();
    inner.remove_prefix(1);
    text += letter == '\\' ? unescaped(inner) : std::string(1, letter);
  }
  return text;
}

Json Reader::scalar(Notation notation) {
  const auto is_part = [](char letter) { return letter == '+' || is_in_name(letter); };
  const std::string_view word(rest_.begin(), std::ranges::find_if_not(rest_, is_part));
  skip(word.size());
  if (notation != Notation::json && (word == "True" || word == "False")) return word == "True";
  if (notation != Notation::json && word == "None") return nullptr;
  Json found = Json::parse(word, nullptr, /*allow_exceptions=*/false);
  if (found.is_discarded()) throw Malformed("expected a value");
  // It would reach the tool rounded.
  if (found.is_number_float() && word.find_first_of(".eE") == nowhere)
    throw Malformed("a whole number has more than 64 bits");
  return found;
}

}  // namespace ftune::tools
