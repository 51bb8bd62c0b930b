#include "text/jinja/printing.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "text/jinja/characters.hpp"
#include "text/jinja/operators.hpp"

namespace ftune::jinja {
namespace {

std::string float_repr(double number) {
  if (std::isnan(number)) return "nan";
  std::string text = fmt::format("{}", number);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

// Writes `character` as a backslash and a letter, if it is among `specials`.
bool write_escape(std::string& out, std::string_view character, std::string_view specials,
                  std::string_view letters) {
  const std::size_t at = specials.find(character);
  if (at != std::string_view::npos) out += {'\\', letters[at]};
  return at != std::string_view::npos;
}

std::string string_repr(std::string_view text) {
  const auto has = [&](char quote) { return text.find(quote) != std::string_view::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  std::string out(quote);
  for (const std::string_view character : characters(text)) {
    if (write_escape(out, character, "\\\n\r\t", "\\nrt")) continue;
    if (write_escape(out, character, quote, quote)) continue;
    if (is_printable(character)) {
      out += character;
    } else if (const std::int32_t code = decode(character); code <= 0xFF) {
      out += fmt::format("\\x{:02x}", code);
    } else {
      out += code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
    }
  }
  return out += quote;
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  std::string take() { return std::move(out_); }

  void write(const Value& value) {
    switch (value.kind()) {
      case Kind::none: out_ += "null"; break;
      case Kind::boolean: out_ += value.truthy() ? "true" : "false"; break;
      case Kind::integer: out_ += repr(value); break;
      case Kind::real: write_real(value.real()); break;
      case Kind::string: write_string(value.string()); break;
      case Kind::list:
      case Kind::tuple:
        write_each("[]", value.items(), [&](const Value& item) { write(item); });
        break;
      case Kind::dict: write_object(value.entries()); break;
      default: value.reject("something that JSON can hold");
    }
  }

 private:
  void write_real(double number) {
    if (std::isinf(number)) {
      out_ += number < 0 ? "-Infinity" : "Infinity";
    } else {
      out_ += std::isnan(number) ? "NaN" : float_repr(number);
    }
  }

  void write_string(std::string_view text) {
    out_ += '"';
    while (!text.empty()) {
      const std::string_view character = first_character(text);
      text.remove_prefix(character.size());
      if (write_escape(out_, character, "\"\\\n\r\t\b\f", "\"\\nrtbf")) continue;
      const auto byte = static_cast<unsigned char>(character.front());
      if (byte >= ' ' && (byte <= '~' || !style_.ensure_ascii)) {
        out_ += character;
      } else if (const std::int32_t code = decode(character); code <= 0xFFFF) {
        out_ += fmt::format("\\u{:04x}", code);
      } else {
        const std::int32_t rest = code - 0x10000;
        out_ += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + rest / 0x400, 0xDC00 + rest % 0x400);
      }
    }
    out_ += '"';
  }

  void write_object(Dict entries) {
    if (style_.sort_keys) std::ranges::stable_sort(entries, less, &Dict::value_type::first);
    write_each("{}", entries, [&](const Dict::value_type& entry) {
      const auto& [key, value] = entry;
      if (key.has_items()) key.reject("a key that JSON can hold");
      write_string(key.is(Kind::string) ? key.string() : to_json(key, {}));
      out_ += style_.key_separator;
      write(value);
    });
  }

  template <typename Items, typename Write>
  void write_each(std::string_view brackets, const Items& items, const Write& write_item) {
    out_ += brackets.front();
    ++depth_;
    for (const auto& item : items) {
      if (&item != items.data()) out_ += style_.item_separator;
      break_line();
      write_item(item);
      check_size(out_.size());
    }
    --depth_;
    if (!items.empty()) break_line();
    out_ += brackets.back();
  }

  void break_line() {
    if (!style_.indent) return;
    out_ += '\n';
    check_size(style_.indent->size() * depth_);
    for (std::size_t level = 0; level < depth_; ++level) out_ += *style_.indent;
  }

  const JsonStyle& style_;
  std::string out_;
  std::size_t depth_ = 0;
};

// Adds one of the items of a list or dict to `out`, which holds at least the opening bracket.
void add_item(std::string& out, const std::string& item) {
  if (out.size() > 1) out += ", ";
  out += item;
  check_size(out.size());
}

std::optional<std::size_t> parse_count(std::string_view digits) {
  std::size_t count = 0;
  const auto [stop, error] = std::from_chars(digits.begin(), digits.end(), count);
  return error == std::errc() && stop == digits.end() ? std::optional(count) : std::nullopt;
}

std::string convert(std::string_view conversion, const Value& value) {
  if (conversion == "s") return str(value);
  if (conversion == "r") return repr(value);
  if (conversion == "d" || conversion == "i") return repr(truncate(value));
  if (conversion == "f") return fmt::format("{:f}", value.real());
  if (conversion.size() <= 4 && conversion.starts_with('.') && conversion.ends_with('f')) {
    if (const auto digits = parse_count(conversion.substr(1, conversion.size() - 2))) {
      return fmt::format("{:.{}f}", value.real(), *digits);
    }
  }
  throw Fault("the format \"%{}\" is not supported", conversion);
}

const Value& field_value(std::string_view field, const Arguments& arguments, std::size_t& next) {
  const std::optional<std::size_t> index = field.empty() ? next++ : parse_count(field);
  if (index && *index < arguments.positional.size()) return arguments.positional[*index];
  for (const auto& [name, value] : arguments.named) {
    if (name == field) return value;
  }
  throw Fault("the format field \"{{{}}}\" has no argument, or is not supported", field);
}

}  // namespace

std::string str(const Value& value) {
  if (value.is(Kind::undefined)) return "";
  return value.is(Kind::string) ? value.string() : repr(value);
}

std::string repr(const Value& value) {
  switch (value.kind()) {
    case Kind::undefined: return "Undefined";
    case Kind::none: return "None";
    case Kind::boolean: return value.truthy() ? "True" : "False";
    case Kind::integer: return std::to_string(value.integer());
    case Kind::real: return float_repr(value.real());
    case Kind::string: return string_repr(value.string());
    case Kind::list:
    case Kind::tuple: {
      std::string out = value.is(Kind::list) ? "[" : "(";
      for (const Value& item : value.items()) add_item(out, repr(item));
      if (value.is(Kind::list)) return out += ']';
      return out += length(value) == 1 ? ",)" : ")";
    }
    case Kind::dict: {
      std::string out = "{";
      for (const auto& [key, item] : value.entries()) add_item(out, repr(key) + ": " + repr(item));
      return out += '}';
    }
    default: value.reject("something that can be printed");
  }
}

std::string to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value);
  return writer.take();
}

Value escape_html(const Value& value) {
  if (value.is_markup()) return value;
  std::string out;
  for (const char byte : str(value)) {
    switch (byte) {
      case '&': out += "&amp;"; break;
      case '<': out += "&lt;"; break;
      case '>': out += "&gt;"; break;
      case '"': out += "&#34;"; break;
      case '\'': out += "&#39;"; break;
      default: out += byte;
    }
  }
  return Value::markup(std::move(out));
}

std::string format_percent(std::string_view pattern, const Value& values) {
  const List items = values.is(Kind::tuple) ? values.items() : List{values};
  std::size_t next = 0;
  std::string out;
  for (std::size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] != '%') {
      out += pattern[at];
      continue;
    }
    const std::size_t start = at + 1;
    at = pattern.find_first_not_of(".0123456789", start);
    if (at == std::string_view::npos) throw Fault("the format ends in the middle of a %");
    const std::string_view conversion = pattern.substr(start, at + 1 - start);
    if (conversion != "%" && next == items.size()) throw Fault("the format needs more values");
    out += conversion == "%" ? "%" : convert(conversion, items[next++]);
    check_size(out.size());
  }
  if (next < items.size()) throw Fault("the format needs fewer values");
  return out;
}

std::string format_braces(std::string_view pattern, const Arguments& arguments) {
  std::size_t next = 0;
  std::string out;
  while (!pattern.empty()) {
    std::size_t used = 1;
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      out += pattern.front();
      used = 2;
    } else if (pattern.front() == '{' || pattern.front() == '}') {
      const std::size_t close = pattern.find('}');
      if (close == 0 || close == std::string_view::npos) throw Fault("the format has a lone brace");
      out += str(field_value(pattern.substr(1, close - 1), arguments, next));
      check_size(out.size());
      used = close + 1;
    } else {
      out += pattern.front();
    }
    pattern.remove_prefix(used);
  }
  return out;
}

}  // namespace ftune::jinja
