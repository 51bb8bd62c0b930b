#include "recipe/types.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>

#include <fmt/ranges.h>

#include "recipe/scalars.hpp"
#include "recipe/variables.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {
namespace {

using Names = std::vector<std::string>;

// "a, b or c"
std::string either(const Names& words) {
  if (words.size() == 1) return words.front();
  return fmt::format("{} or {}", fmt::join(words.begin(), words.end() - 1, ", "), words.back());
}

std::optional<std::int64_t> parse_whole(std::string_view text) {
  if (const auto integer = parse_integer(text)) return integer;
  constexpr double exact_below = 0x1p53;
  const auto number = parse_real(text);
  if (!number || *number != std::trunc(*number) || std::abs(*number) >= exact_below) {
    return std::nullopt;
  }
  return static_cast<std::int64_t>(*number);
}

std::optional<std::string> read_text(const Value& value, const Context& /*context*/) {
  if (value.is_null() || value.text.empty()) return std::nullopt;
  return value.text;
}

// A list, or names with commas between them, which are easier to type in a shell.
std::optional<Names> read_names(const Value& value, const Context& context) {
  if (value.is_map()) return std::nullopt;
  Names found;
  if (value.is_null()) return found;
  for (const Value& item : value.is_list() ? value.children : std::vector{value}) {
    if (!read_text(item, context)) return std::nullopt;
    std::size_t start = item.text.find_first_not_of(", ");
    while (start != std::string::npos) {
      const std::size_t end = item.text.find_first_of(", ", start);
      found.push_back(item.text.substr(start, end - start));
      start = item.text.find_first_not_of(", ", end);
    }
  }
  return found;
}

// With the types that Python's YAML reader gives, as templates are written against those.
std::string to_json(const Value& value) {
  if (value.is_scalar()) {
    if (value.quoted || value.text == "none") return quote(value.text);
    if (value.is_null()) return "null";
    if (const auto truth = parse_boolean(value.text)) return *truth ? "true" : "false";
    if (const auto integer = parse_integer(value.text)) return std::to_string(*integer);
    if (const auto number = parse_real(value.text)) return format_real(*number);
    return quote(value.text);
  }
  Names parts;
  for (const Value& child : value.children) {
    parts.push_back(value.is_map() ? quote(child.key) + ": " + to_json(child) : to_json(child));
  }
  return value.is_map() ? fmt::format("{{{}}}", fmt::join(parts, ", "))
                        : fmt::format("[{}]", fmt::join(parts, ", "));
}

}  // namespace

std::string write_text(std::string_view text) {
  const auto is_safe = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '/' || letter == '.' ||
           letter == '-';
  };
  const bool bare = !text.empty() && std::ranges::all_of(text, is_safe) &&
                    (std::isalpha(static_cast<unsigned char>(text[0])) != 0 || text[0] == '/') &&
                    !parse_boolean(text) && !Value{.text = std::string(text)}.is_null();
  return bare ? std::string(text) : quote(escape_variables(text));
}

std::string write_list(const Names& items) {
  Names written;
  written.reserve(items.size());
  for (const std::string& item : items) written.push_back(write_text(item));
  return fmt::format("[{}]", fmt::join(written, ", "));
}

std::string or_word(std::string_view json_schema, std::string_view word) {
  return fmt::format(R"({{"anyOf": [{}, {{"const": {}}}]}})", json_schema,
                     word == "null" ? "null" : quote(word));
}

std::string one_or_list(std::string_view json_schema) {
  return fmt::format(R"({{"anyOf": [{0}, {{"type": "array", "items": {0}}}]}})", json_schema);
}

Type<bool> boolean() {
  const auto read = [](const Value& value, const Context&) -> std::optional<bool> {
    if (value.text == "0" || value.text == "1") return value.text == "1";
    return parse_boolean(value.text);
  };
  return {"true or false", read, [](bool truth) { return truth ? "true" : "false"; }, Shape::flag,
          R"({"type": "boolean"})"};
}

Type<std::int64_t> whole(std::int64_t least, std::int64_t most) {
  const auto read = [=](const Value& value, const Context& context) {
    const auto number = parse_whole(value.text);
    if (number > most) {
      throw InputError("{}: {} is {}; expected at most {}", value.place, context.key, shown(value),
                       most);
    }
    return number >= least ? number : std::nullopt;
  };
  return {fmt::format("a whole number from {} up", least), read,
          [](std::int64_t number) { return std::to_string(number); }, Shape::scalar,
          fmt::format(R"({{"type": "integer", "minimum": {}, "maximum": {}}})", least, most)};
}

// TRL switches top-k off with 0 or null, and vLLM with -1.
Type<std::int64_t> count_or_off() {
  Type<std::int64_t> type = whole(-1);
  type.expected = "a whole number; 0, -1 and null mean off";
  type.json_schema = or_word(type.json_schema, "null");
  type.read = [read = type.read](const Value& value, const Context& context) {
    const std::optional<std::int64_t> count = value.is_null() ? 0 : read(value, context);
    return count == -1 ? 0 : count;
  };
  return type;
}

Type<double> real(Range range) {
  const auto read = [=](const Value& value, const Context&) {
    const auto number = parse_real(value.text);
    return number && range.holds(*number) ? number : std::nullopt;
  };
  return {fmt::format("a number {}", range.words), read, format_real, Shape::scalar,
          fmt::format(R"({{"type": "number"{}{}}})", range.json_bounds.empty() ? "" : ", ",
                      range.json_bounds)};
}

Type<std::array<double, 2>> two_reals(Range range) {
  using Pair = std::array<double, 2>;
  const auto read = [item = real(range)](const Value& value,
                                         const Context& context) -> std::optional<Pair> {
    if (!value.is_list() || value.children.size() != 2) return std::nullopt;
    const auto first = item.read(value.children[0], context);
    const auto second = item.read(value.children[1], context);
    if (!first || !second) return std::nullopt;
    return Pair{*first, *second};
  };
  const auto write = [](const Pair& pair) {
    return fmt::format("[{}, {}]", format_real(pair[0]), format_real(pair[1]));
  };
  return {fmt::format("a list of two numbers {}", range.words), read, write, Shape::list,
          fmt::format(R"({{"type": "array", "items": {}, "minItems": 2, "maxItems": 2}})",
                      real(range).json_schema)};
}

Type<std::optional<double>> bound() {
  Type<std::optional<double>> type = nullable(real(non_negative));
  type.read = [read = type.read](const Value& value, const Context& context) {
    auto result = read(value, context);
    if (result && *result == 0.0) result->reset();
    return result;
  };
  return type;
}

Type<std::int64_t> byte_count() {
  const auto read = [](const Value& value, const Context&) -> std::optional<std::int64_t> {
    static const std::map<std::string, double> units{
        {"b", 1}, {"mb", 1e6}, {"gb", 1e9}, {"mib", 0x1p20}, {"gib", 0x1p30}};
    const std::string text = lower_case(value.text);
    const std::size_t number_end = text.find_last_of("0123456789") + 1;
    const auto unit = units.find(text.substr(text.find_last_of("0123456789 ") + 1));
    const auto number = parse_real(text.substr(0, number_end));
    if (unit == units.end() || !number || text.size() > number_end + 1 + unit->first.size())
      return std::nullopt;
    const double bytes = *number * unit->second;
    if (bytes < 1 || bytes > 0x1p52) return std::nullopt;
    return static_cast<std::int64_t>(bytes);
  };
  const auto write = [](std::int64_t bytes) {
    return bytes % (1 << 20) == 0 ? fmt::format("{}GiB", static_cast<double>(bytes) / 0x1p30)
                                  : fmt::format("{}B", bytes);
  };
  return {"a size such as 22GiB", read, write, Shape::scalar,
          R"({"type": "string", "pattern": "^[0-9.][0-9._eE+]* ?([MmGg][Ii]?)?[Bb]$"})"};
}

Type<Interval> interval() {
  const Type<std::int64_t> steps = whole(1);
  const auto read = [=](const Value& value, const Context& context) -> std::optional<Interval> {
    if (lower_case(value.text) == "epoch") return Interval{.each_epoch = true};
    if (const auto count = steps.read(value, context)) return Interval{.steps = *count};
    return std::nullopt;
  };
  const auto write = [](const Interval& every) {
    return every.each_epoch ? "epoch" : std::to_string(every.steps);
  };
  return {steps.expected + ", or epoch", read, write, Shape::scalar,
          or_word(steps.json_schema, "epoch")};
}

Type<std::string> text() { return {"some text", read_text, write_text}; }

Type<std::optional<std::string>> wording() {
  const auto read_quoted = [](const Value& value, const Context& context) {
    return value.is_scalar() && value.quoted ? value.text : read_text(value, context);
  };
  auto type = nullable(Type<std::string>{"some text", read_quoted, write_text});
  // A shell has taken the quotes away.
  type.read = [read = type.read](Value value, const Context& context) {
    if (value.is_null() && value.place.starts_with(command_line)) value = {.quoted = true};
    return read(value, context);
  };
  return type;
}

Type<std::string> device_name() {
  const auto read = [](const Value& value, const Context&) -> std::optional<std::string> {
    constexpr std::string_view numbered = "cuda:";
    constexpr std::int64_t most_devices = 128;  // LibTorch's device index is a signed byte.
    std::string name = lower_case(value.text);
    if (name == "auto" || name == "cpu" || name == "cuda") return name;
    if (!name.starts_with(numbered)) return std::nullopt;
    const auto index = parse_integer(name.substr(numbered.size()));
    if (!index || *index < 0 || *index >= most_devices) return std::nullopt;
    return fmt::format("{}{}", numbered, *index);
  };
  return {"auto, cpu, cuda or cuda:N", read, write_text, Shape::scalar,
          R"json({"type": "string", "pattern": "^(auto|cpu|cuda(:[0-9]+)?)$"})json"};
}

Type<Names> device_list() {
  const auto read = [](const Value& value, const Context& context) -> std::optional<Names> {
    auto found = read_names(value, context);
    if (!found || found->empty()) return std::nullopt;
    if (found->size() == 1 && lower_case(found->front()) == "auto") return Names();
    for (std::string& word : *found) {
      const auto name = device_name().read({.text = word}, context);
      if (!name || *name == "auto" || *name == "cuda") return std::nullopt;
      word = *name;
    }
    return found;
  };
  const auto write = [](const Names& items) { return items.empty() ? "auto" : write_list(items); };
  return {"auto, or a list of cpu and cuda:N", read, write, Shape::list,
          or_word(one_or_list(R"json({"type": "string", "pattern": "^(cpu|cuda:[0-9]+)$"})json"),
                  "auto")};
}

Type<Names> names() {
  return {"a list of names", read_names, write_list, Shape::list,
          or_word(one_or_list(text().json_schema), "null")};
}

Type<Names> distinct_texts() {
  const auto read = [](const Value& value, const Context& context) -> std::optional<Names> {
    Names found;
    if (value.is_null()) return found;
    for (const Value& item : value.is_list() ? value.children : std::vector{value}) {
      const std::optional<std::string> text = read_text(item, context);
      if (!text || text->empty() || std::ranges::count(found, *text) > 0) return std::nullopt;
      found.push_back(*text);
    }
    return found;
  };
  return {"a list of texts, none empty and none twice", read, write_list, Shape::list,
          or_word(one_or_list(text().json_schema), "null")};
}

Type<Names> names_or_all() {
  const auto read = [](const Value& value, const Context& context) -> std::optional<Names> {
    auto found = read_names(value, context);
    if (!found || found->empty()) return std::nullopt;
    if (*found == Names{"all"}) found->clear();
    return found;
  };
  const auto write = [](const Names& items) { return items.empty() ? "all" : write_list(items); };
  return {"all, or a list of one or more names", read, write, Shape::list,
          one_or_list(text().json_schema)};
}

Type<std::map<std::string, std::string>> text_by_name(Names known) {
  using Map = std::map<std::string, std::string>;
  std::string expected = fmt::format("a map from {} to text", either(known));
  Names properties;
  for (const std::string& name : known)
    properties.push_back(quote(name) + ": " + nullable(text()).json_schema);
  auto read = [known = std::move(known)](const Value& value,
                                         const Context& context) -> std::optional<Map> {
    if (!value.is_map() && !value.is_null()) return std::nullopt;
    Map entries;
    for (const Value& entry : value.children) {
      if (std::ranges::find(known, entry.key) == known.end()) {
        throw InputError("{}: {} has the key {}; expected {}.{}", entry.place, context.key,
                         quote(entry.key), either(known), did_you_mean(entry.key, known));
      }
      if (entry.is_null()) continue;
      if (!read_text(entry, context)) return std::nullopt;
      entries[entry.key] = entry.text;
    }
    return entries;
  };
  const auto write = [](const Map& entries) {
    Names parts;
    for (const auto& [name, item] : entries) parts.push_back(name + ": " + write_text(item));
    return fmt::format("{{{}}}", fmt::join(parts, ", "));
  };
  return {
      std::move(expected), std::move(read), write, Shape::map,
      fmt::format(
          R"({{"type": ["object", "null"], "properties": {{{}}}, "additionalProperties": false}})",
          fmt::join(properties, ", "))};
}

Type<std::string> json_object() {
  const auto read = [](const Value& value, const Context&) -> std::optional<std::string> {
    if (value.is_null()) return "{}";
    if (!value.is_map()) return std::nullopt;
    return to_json(value);
  };
  return {"a map", read, escape_variables, Shape::map, R"({"type": ["object", "null"]})"};
}

Type<std::size_t> one_of(Names words) {
  const auto read = [=](const Value& value, const Context&) -> std::optional<std::size_t> {
    const auto found = std::ranges::find(words, lower_case(value.text));
    if (found == words.end()) return std::nullopt;
    return found - words.begin();
  };
  std::string expected = either(words);
  Names quoted;
  for (const std::string& word : words) quoted.push_back(quote(word));
  return {std::move(expected), read,
          [words = std::move(words)](std::size_t position) { return words.at(position); },
          Shape::scalar, fmt::format(R"({{"enum": [{}]}})", fmt::join(quoted, ", "))};
}

}  // namespace ftune::recipe
