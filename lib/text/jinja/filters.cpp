#include "text/jinja/filters.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <unordered_map>

#include "text/jinja/characters.hpp"
#include "text/jinja/methods.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/predicates.hpp"
#include "text/jinja/printing.hpp"

namespace ftune::jinja {
namespace {

// Strings

Value as_string(const Value& value) { return value.is(Kind::string) ? value : str(value); }

// An indent, given as text or as a number of spaces.
std::string indentation(const Value& width) {
  return (width.is(Kind::string) ? width : multiply(" ", width.integer())).string();
}

Value indent(const Value& value, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.bind("width", "first", "blank");
  const std::string margin = indentation(width.is_absent() ? 4 : width);
  const Value lines = call_string_method(value.string() + '\n', "splitlines");
  std::string text;
  for (const Value& line : lines.items()) {
    const bool is_first = &line == lines.items().data();
    if (!is_first) text += '\n';
    if (is_first ? first.truthy() : blank.truthy() || line.truthy()) text += margin;
    text += line.string();
    check_size(text.size());
  }
  return text;
}

// Unlike str.title, this starts a word only after whitespace, a hyphen or an opening bracket.
Value title(const Value& value) {
  const std::string text = str(value);
  std::string result;
  bool in_word = false;
  for (const std::string_view character : characters(text)) {
    result += in_word ? to_lower(character) : to_upper(character);
    in_word = !is_space(character) && character.find_first_of("-({[<") == std::string_view::npos;
  }
  return result;
}

Value trim(const Value& value, const Arguments& arguments) {
  return call_string_method(as_string(value), "strip", arguments);
}

Value replace(const Value& value, const Arguments& arguments) {
  const auto [old, replacement, count] = arguments.bind("old", "new", "count");
  return call_string_method(str(value), "replace", {{str(old), str(replacement), count}});
}

Value format(const Value& value, const Arguments& arguments) {
  return format_percent(str(value), {arguments.positional, Kind::tuple});
}

Value json(const Value& value, const Arguments& arguments) {
  const auto [ensure_ascii, width, separators, sort_keys] =
      arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = ensure_ascii.truthy(), .sort_keys = sort_keys.truthy()};
  if (width.is_given()) {
    style.indent = indentation(width);
    style.item_separator = ",";
  }
  if (separators.is_given()) {
    style.item_separator = get_item(separators, 0).string();
    style.key_separator = get_item(separators, 1).string();
  }
  return to_json(value, style);
}

// Numbers

template <typename Number>
std::optional<Number> parse(std::string_view text) {
  text = strip(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && stop == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> as_real(const Value& value) {
  value.require_defined();
  if (value.is(Kind::string)) return parse<double>(value.string());
  return value.is_number() ? std::optional(value.real()) : std::nullopt;
}

Value to_float(const Value& value, const Arguments& arguments) {
  const auto [otherwise] = arguments.bind("default");
  if (const auto number = as_real(value)) return *number;
  return otherwise.is_absent() ? 0.0 : otherwise;
}

Value to_integer(const Value& value, const Arguments& arguments) {
  const auto [otherwise] = arguments.bind("default");
  if (value.is_whole()) return value.integer();
  if (value.is(Kind::string)) {
    if (const auto number = parse<std::int64_t>(value.string())) return *number;
  }
  if (const auto number = as_real(value); number && std::isfinite(*number))
    return truncate(*number);
  return otherwise.is_absent() ? 0 : otherwise;
}

Value round(const Value& value, const Arguments& arguments) {
  const auto [precision, method] = arguments.bind("precision", "method");
  const std::int64_t digits = precision.is_absent() ? 0 : precision.integer();
  if (digits < 0 || digits > 99) throw Fault("rounding to {} digits is not supported", digits);
  const double scale = std::pow(10.0, static_cast<double>(digits));
  if (method == "ceil") return std::ceil(value.real() * scale) / scale;
  if (method == "floor") return std::floor(value.real() * scale) / scale;
  if (!method.is_absent() && method != "common") method.reject("common, ceil or floor");
  if (value.is_whole()) return value.integer();
  // Printing rounds the exact binary value, as Python does; scaling would round twice.
  return to_float(fmt::format("{:.{}f}", value.real(), digits), {});
}

Value absolute(const Value& value) { return value.real() < 0 ? negate(value) : add(value, 0); }

// Sequences

List items_of(const Value& value) { return iterate(value).items(); }

// Follows a path such as "function.name" or "calls.0"; with no path, gives the item itself.
Value pick(Value item, const Value& path) {
  if (!path.is_given()) return item;
  if (!path.is(Kind::string)) return get_item(item, path);
  const Value steps = call_string_method(path, "split", {{"."}});
  for (const Value& step : steps.items()) {
    const auto index = parse<std::size_t>(step.string());
    item = get_item(item, index ? *index : step);
  }
  return item;
}

// Each item after the key that orders it.
Dict with_keys(const Value& value, const Value& path, const Value& case_sensitive) {
  Dict keyed;
  for (const Value& item : items_of(value)) {
    const Value key = pick(item, path);
    const bool fold = key.is(Kind::string) && !case_sensitive.truthy();
    keyed.emplace_back(fold ? to_lower(key.string()) : key, item);
  }
  return keyed;
}

Value sorted(const Value& value, const Arguments& arguments) {
  const auto [reverse, case_sensitive, path] =
      arguments.bind("reverse", "case_sensitive", "attribute");
  Dict keyed = with_keys(value, path, case_sensitive);
  const auto before = [descending = reverse.truthy()](const Value& one, const Value& other) {
    return one != other && (descending ? less(other, one) : less(one, other));
  };
  std::ranges::stable_sort(keyed, before, &Dict::value_type::first);
  List items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return items;
}

Value sort_dict(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.bind("case_sensitive", "by", "reverse");
  if (!by.is_absent() && by != "key" && by != "value") by.reject("key or value");
  return sorted(pairs(value.entries()), {{reverse, case_sensitive, by == "value" ? 1 : 0}});
}

Value unique(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  Dict seen;
  List items;
  for (const auto& [key, item] : with_keys(value, path, case_sensitive)) {
    assign(seen, key, {});
    if (seen.size() > items.size()) items.push_back(item);
  }
  return {std::move(items), Kind::generator};
}

Value first(const Value& value) { return get_item(items_of(value), 0); }

Value last(const Value& value) {
  if (value.is(Kind::generator)) value.reject("a list");
  return get_item(items_of(value), -1);
}

template <bool largest>
Value extreme(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  return first(sorted(value, {{largest, case_sensitive, path}}));
}

Value sum(const Value& value, const Arguments& arguments) {
  const auto [path, start] = arguments.bind("attribute", "start");
  Value total = start.is_absent() ? 0 : start;
  for (const Value& item : items_of(value)) total = add(total, pick(item, path));
  return total;
}

Value join(const Value& value, const Arguments& arguments) {
  const auto [separator, path] = arguments.bind("d", "attribute");
  List parts = items_of(value);
  for (Value& part : parts) part = as_string(pick(part, path));
  return call_string_method(str(separator), "join", {{Value(std::move(parts))}});
}

Value reverse(const Value& value) {
  if (value.is(Kind::string)) return slice(value, {}, {}, -1);
  List items = items_of(value);
  std::ranges::reverse(items);
  return {std::move(items), value.is(Kind::generator) ? Kind::list : Kind::generator};
}

Value entries(const Value& value) {
  return {value.is(Kind::undefined) ? List{} : pairs(value.entries()), Kind::generator};
}

// The arguments that remain for a test or a filter that is itself named by an argument.
Arguments after(std::ptrdiff_t count, const Arguments& arguments) {
  return {{arguments.positional.begin() + count, arguments.positional.end()}, arguments.named};
}

Value map(const Value& value, const Arguments& arguments) {
  List items = value.truthy() ? items_of(value) : List{};
  if (arguments.positional.empty()) {
    const auto [path, otherwise] = arguments.bind("attribute", "default");
    path.require_defined();
    for (Value& item : items) {
      item = pick(item, path);
      if (item.is(Kind::undefined) && otherwise.is_given()) item = otherwise;
    }
  } else {
    const std::string& name = arguments.positional.front().string();
    for (Value& item : items) item = apply_filter(name, item, after(1, arguments));
  }
  return {std::move(items), Kind::generator};
}

template <bool wanted, bool by_attribute>
Value select(const Value& value, const Arguments& arguments) {
  const List& given = arguments.positional;
  if (by_attribute && given.empty()) throw Fault("the name of the attribute is missing");
  constexpr std::ptrdiff_t test = by_attribute ? 1 : 0;
  List items = value.truthy() ? items_of(value) : List{};
  std::erase_if(items, [&](const Value& item) {
    const Value subject = by_attribute ? pick(item, given.front()) : item;
    if (std::ssize(given) == test) return subject.truthy() != wanted;
    return apply_test(given[test].string(), subject, after(test + 1, arguments)) != wanted;
  });
  return {std::move(items), Kind::generator};
}

Value or_default(const Value& value, const Arguments& arguments) {
  const auto [otherwise, if_false] = arguments.bind("default_value", "boolean");
  if (if_false.truthy() ? value.truthy() : !value.is(Kind::undefined)) return value;
  return otherwise.is_absent() ? "" : otherwise;
}

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  static const std::unordered_map<std::string_view, Value (*)(const Value&)> plain{
      {"abs", absolute},
      {"capitalize", [](const Value& it) -> Value { return capitalize(str(it)); }},
      {"count", [](const Value& it) -> Value { return length(it); }},
      {"e", escape_html},
      {"escape", escape_html},
      {"first", first},
      {"items", entries},
      {"last", last},
      {"length", [](const Value& it) -> Value { return length(it); }},
      {"list", [](const Value& it) -> Value { return items_of(it); }},
      {"lower", [](const Value& it) -> Value { return to_lower(str(it)); }},
      {"reverse", reverse},
      {"safe", [](const Value& it) { return Value::markup(str(it)); }},
      {"string", as_string},
      {"title", title},
      {"upper", [](const Value& it) -> Value { return to_upper(str(it)); }},
  };
  using Filter = Value (*)(const Value&, const Arguments&);
  static const std::unordered_map<std::string_view, Filter> with_arguments{
      {"d", or_default},
      {"default", or_default},
      {"dictsort", sort_dict},
      {"float", to_float},
      {"format", format},
      {"indent", indent},
      {"int", to_integer},
      {"join", join},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", select<false, false>},
      {"rejectattr", select<false, true>},
      {"replace", replace},
      {"round", round},
      {"select", select<true, false>},
      {"selectattr", select<true, true>},
      {"sort", sorted},
      {"sum", sum},
      {"tojson", json},
      {"trim", trim},
      {"unique", unique},
  };
  if (const auto filter = with_arguments.find(name); filter != with_arguments.end()) {
    return filter->second(value, arguments);
  }
  const auto filter = plain.find(name);
  if (filter == plain.end()) throw Fault("the filter \"{}\" is not supported", name);
  arguments.bind();
  return filter->second(value);
}

}  // namespace ftune::jinja
