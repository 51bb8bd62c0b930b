#include "text/jinja/lexer.hpp"

#include <algorithm>
#include <charconv>

#include "text/jinja/characters.hpp"

namespace ftune::jinja {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;

bool among(char character, std::string_view set) { return set.find(character) != nowhere; }

bool in_name(std::string_view character) {
  return character == "_" || is_letter(character) || is_digit(character);
}

// Every line ends in \n, but the last in nothing.
std::string normalize_newlines(std::string_view source) {
  std::string text;
  for (std::size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(normalize_newlines(source)), rest_(source_) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_text(find_tag());
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (starts_block(rest_, "raw")) {
        read_raw();
      } else if (!rest_.empty()) {
        read_tag();
      }
    }
    add(Token::Type::end, "");
    return std::move(tokens_);
  }

 private:
  char peek(std::size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  bool accept(std::string_view text) {
    return rest_.starts_with(text) && !take(text.size()).empty();
  }
  void skip_space() { take(rest_.size() - strip_start(rest_).size()); }

  void add(Token::Type type, std::string_view spelling, Value value = {}) {
    tokens_.push_back({type, std::string(spelling), std::move(value), line_});
  }

  std::size_t find_tag() const {
    std::size_t at = rest_.find('{');
    while (at != nowhere && !among(peek(at + 1), "{%#")) at = rest_.find('{', at + 1);
    return std::min(at, rest_.size());
  }

  // Whether `text` starts with a block tag that holds nothing but `name`.
  static bool starts_block(std::string_view text, std::string_view name) {
    if (!text.starts_with("{%") || text.size() == 2) return false;
    text = strip_start(text.substr(among(text[2], "+-") ? 3 : 2));
    if (!text.starts_with(name)) return false;
    text = strip_start(text.substr(name.size()));
    return text.starts_with("%}") || text.starts_with("-%}") || text.starts_with("+%}");
  }

  // Reads the `size` bytes before a tag or the end, less the whitespace that the tag removes.
  void read_text(std::size_t size) {
    const bool starts_line = rest_.size() == source_.size() || *(rest_.data() - 1) == '\n';
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = strip_end(text);
    } else if (among(peek(1), "%#") && peek(2) != '+') {
      const std::size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && strip_start(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) add(Token::Type::text, "", text);
  }

  std::string_view open_tag() {
    const std::string_view opener = take(2);
    if (among(peek(), "+-")) take(1);
    return opener;
  }

  // Reads `closer`, if it comes next, with its sign and the whitespace that it removes.
  bool close_tag(std::string_view closer) {
    const bool is_block = closer != "}}";
    const bool has_sign = peek() == '-' || (peek() == '+' && is_block);
    if (!rest_.substr(has_sign ? 1 : 0).starts_with(closer)) return false;
    const char sign = take(has_sign ? 3 : 2).front();
    if (sign == '-') skip_space();
    if (!has_sign && is_block) accept("\n");
    return true;
  }

  void skip_comment() {
    const int line = line_;
    open_tag();
    while (!close_tag("#}")) {
      if (take(1).empty()) fail(line, "this comment is never closed");
    }
  }

  void read_raw() {
    if (take(rest_.find("%}") + 2).ends_with("-%}")) skip_space();
    std::size_t end = rest_.find("{%");
    while (end != nowhere && !starts_block(rest_.substr(end), "endraw")) {
      end = rest_.find("{%", end + 1);
    }
    if (end == nowhere) fail(line_, "this raw block is never closed");
    read_text(end);
    while (!close_tag("%}")) take(1);
  }

  void read_tag() {
    const int line = line_;
    const std::string_view opener = open_tag();
    const std::string_view closer = opener == "{{" ? "}}" : "%}";
    add(Token::Type::symbol, opener);
    // The }} of a dict within a dict does not close the tag.
    int open_braces = 0;
    for (skip_space(); open_braces > 0 || !close_tag(closer); skip_space()) {
      if (rest_.empty()) fail(line, fmt::format("this {} is never closed", opener));
      if (among(peek(), "{}")) open_braces += peek() == '{' ? 1 : -1;
      read_token();
    }
    tokens_.push_back({Token::Type::symbol, std::string(closer), {}, tokens_.back().line});
  }

  void read_token() {
    if (among(peek(), "'\"")) return read_string();
    if (among(peek(), digits)) return read_number();
    std::size_t size = 0;
    while (size < rest_.size() && in_name(first_character(rest_.substr(size)))) {
      size += first_character(rest_.substr(size)).size();
    }
    if (size > 0) return add(Token::Type::name, take(size));
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (accept(pair)) return add(Token::Type::symbol, pair);
    }
    if (!among(peek(), "+-*/%~[](){}<>=.:|,")) {
      fail(line_, fmt::format("unexpected character \"{}\"", first_character(rest_)));
    }
    add(Token::Type::symbol, take(1));
  }

  void read_number() {
    // In `rows.0.1`, the numbers are two indexes and not one float.
    const bool is_index = *(rest_.data() - 1) == '.';
    std::string text;
    const auto read_digits_after = [&](std::size_t lead) {
      if (!among(peek(lead), digits)) return false;
      text += take(rest_.find_first_not_of("0123456789_", lead));
      return true;
    };
    read_digits_after(0);
    const bool has_fraction = !is_index && peek() == '.' && read_digits_after(1);
    const bool has_exponent =
        among(peek(), "eE") && read_digits_after(among(peek(1), "+-") ? 2 : 1);
    std::erase(text, '_');
    add(Token::Type::literal, "",
        has_fraction || has_exponent ? parse<double>(text) : parse<std::int64_t>(text));
  }

  template <typename Number>
  Value parse(std::string_view text) const {
    Number number{};
    if (std::from_chars(text.begin(), text.end(), number).ec != std::errc()) {
      fail(line_, fmt::format("the number {} needs more than 64 bits", text));
    }
    return number;
  }

  void read_string() {
    const int line = line_;
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) fail(line, "this string is never closed");
      if (accept("\\")) {
        text += read_escape();
      } else {
        text += take(1);
      }
    }
    tokens_.push_back({Token::Type::literal, "", std::move(text), line});
  }

  std::string read_escape() {
    if (const std::size_t at = std::string_view("\\'\"abfnrtv").find(peek()); at != nowhere) {
      take(1);
      return {std::string_view("\\'\"\a\b\f\n\r\t\v")[at]};
    }
    if (accept("\n")) return "";
    if (accept("x")) return read_code_point(2, 16);
    if (accept("u")) return read_code_point(4, 16);
    if (accept("U")) return read_code_point(8, 16);
    const std::size_t octal_digits = std::min<std::size_t>(rest_.find_first_not_of("01234567"), 3);
    return octal_digits > 0 ? read_code_point(octal_digits, 8) : "\\";
  }

  std::string read_code_point(std::size_t size, int base) {
    const std::string_view text = take(size);
    std::uint32_t code = 0;
    const auto [stop, error] = std::from_chars(text.begin(), text.end(), code, base);
    const bool is_character = code < 0xD800 || (code > 0xDFFF && code <= 0x10FFFF);
    if (error != std::errc() || stop != text.end() || !is_character) {
      fail(line_, fmt::format("the escape \"{}\" names no character", text));
    }
    return encode(static_cast<std::int32_t>(code));
  }

  static constexpr std::string_view digits = "0123456789";

  std::string source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(source).run(); }

void fail(int line, std::string_view message) {
  Fault fault("{}", message);
  fault.line = line;
  throw std::move(fault);
}

}  // namespace ftune::jinja
