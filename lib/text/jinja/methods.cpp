#include "text/jinja/methods.hpp"

#include <algorithm>
#include <unordered_map>

#include "text/jinja/characters.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"

namespace ftune::jinja {
namespace {

using Method = Value (*)(const Value& self, const Arguments& arguments);
using Methods = std::unordered_map<std::string_view, Method>;

constexpr std::size_t nowhere = std::string_view::npos;

enum class Side : std::uint8_t { start, end, both };

template <Side side>
Value strip_method(const Value& self, const Arguments& arguments) {
  const Value set = arguments.bind("chars")[0];
  const auto unwanted = [&](std::string_view character) {
    if (character.empty()) return false;
    return set.is_given() ? set.string().find(character) != nowhere : is_space(character);
  };
  std::string_view text = self.string();
  while (side != Side::end && unwanted(first_character(text))) {
    text.remove_prefix(first_character(text).size());
  }
  while (side != Side::start && unwanted(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  return self.is_markup() ? Value::markup(std::string(text)) : text;
}

// The text between the optional `start` and `end` arguments of a search.
Value window(const Value& self, const Value& start, const Value& end) {
  return start.is_given() || end.is_given() ? slice(self, start, end, {}) : self;
}

template <Side side>
Value has_affix(const Value& self, const Arguments& arguments) {
  const auto [affixes, start, end] = arguments.bind("affix", "start", "end");
  const std::string text = window(self, start, end).string();
  const auto matches = [&](const Value& affix) {
    return side == Side::start ? text.starts_with(affix.string()) : text.ends_with(affix.string());
  };
  return affixes.is(Kind::tuple) ? std::ranges::any_of(affixes.items(), matches) : matches(affixes);
}

template <Side side>
Value remove_affix(const Value& self, const Arguments& arguments) {
  const std::size_t size = arguments.bind("affix")[0].string().size();
  if (!has_affix<side>(self, arguments).truthy()) return self;
  return self.string().substr(side == Side::start ? size : 0, self.string().size() - size);
}

template <Side side>
Value find_method(const Value& self, const Arguments& arguments) {
  const auto [part, start, end] = arguments.bind("sub", "start", "end");
  const std::string text = window(self, start, end).string();
  const std::size_t at = side == Side::start ? text.find(part.string()) : text.rfind(part.string());
  if (at == nowhere) return -1;
  return (start.is_given() ? length(slice(self, {}, start, {})) : 0) +
         count_characters(std::string_view(text).substr(0, at));
}

template <Side side>
Value index_method(const Value& self, const Arguments& arguments) {
  Value index = find_method<side>(self, arguments);
  if (index == -1) throw Fault("the string does not contain what index() looks for");
  return index;
}

// Takes the word at one side off `text`, which has no whitespace at that side.
std::string_view take_word(std::string_view& text, Side side) {
  const std::string_view whole = text;
  while (!text.empty()) {
    const auto character = side == Side::start ? first_character(text) : last_character(text);
    if (is_space(character)) break;
    text = text.substr(side == Side::start ? character.size() : 0, text.size() - character.size());
  }
  return whole.substr(side == Side::start ? 0 : text.size(), whole.size() - text.size());
}

template <Side side>
Value split(const Value& self, const Arguments& arguments) {
  const auto [separator, limit] = arguments.bind("sep", "maxsplit");
  const std::int64_t most = limit.is_absent() ? -1 : limit.integer();
  std::string_view rest = self.string();
  List parts;
  const auto may_split = [&] {
    check_size(parts.size() * sizeof(Value));
    return std::ssize(parts) != most;
  };
  if (separator.is_given()) {
    const std::string& mark = separator.string();
    if (mark.empty()) throw Fault("can't split at an empty string");
    while (may_split()) {
      const std::size_t at = side == Side::start ? rest.find(mark) : rest.rfind(mark);
      if (at == nowhere) break;
      const std::string_view before = rest.substr(0, at);
      const std::string_view after = rest.substr(at + mark.size());
      parts.emplace_back(side == Side::start ? before : after);
      rest = side == Side::start ? after : before;
    }
    parts.emplace_back(rest);
  } else {
    const auto skip_space = side == Side::start ? strip_start : strip_end;
    for (rest = skip_space(rest); !rest.empty() && may_split(); rest = skip_space(rest)) {
      parts.emplace_back(take_word(rest, side));
    }
    if (!rest.empty()) parts.emplace_back(rest);
  }
  if (side == Side::end) std::ranges::reverse(parts);
  return parts;
}

template <Side side>
Value partition(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.bind("sep")[0].string();
  const List parts = split<side>(self, {{separator, 1}}).items();
  if (parts.size() == 2) return {List{parts[0], separator, parts[1]}, Kind::tuple};
  return {side == Side::start ? List{self, "", ""} : List{"", "", self}, Kind::tuple};
}

Value split_lines(const Value& self, const Arguments& arguments) {
  constexpr std::string_view breaks = "\n\r\v\f\x1c\x1d\x1e\xc2\x85\u2028\u2029";
  const bool keep_ends = arguments.bind("keepends")[0].truthy();
  List lines;
  std::string line;
  for (std::string_view rest = self.string(); !rest.empty();) {
    const auto character = rest.starts_with("\r\n") ? rest.substr(0, 2) : first_character(rest);
    rest.remove_prefix(character.size());
    const bool ends_line = breaks.find(first_character(character)) != nowhere;
    if (!ends_line || keep_ends) line += character;
    if (ends_line || rest.empty()) lines.emplace_back(std::exchange(line, {}));
    check_size(lines.size() * sizeof(Value));
  }
  return lines;
}

Value join(const Value& self, const Arguments& arguments) {
  const Value parts = iterate(arguments.bind("iterable")[0]);
  std::string text;
  for (const Value& part : parts.items()) {
    if (&part != parts.items().data()) text += self.string();
    text += part.string();
    check_size(text.size());
  }
  return text;
}

Value replace(const Value& self, const Arguments& arguments) {
  const auto [old, replacement, limit] = arguments.bind("old", "new", "count");
  const std::int64_t most = limit.is_given() ? limit.integer() : -1;
  if (!old.string().empty()) return join(replacement, {{split<Side::start>(self, {{old, most}})}});
  // An empty string is found before every character, and at the end.
  std::string text;
  std::string_view rest = self.string();
  for (std::int64_t done = 0; done != most; ++done) {
    text += replacement.string();
    check_size(text.size());
    if (rest.empty()) break;
    text += first_character(rest);
    rest.remove_prefix(first_character(rest).size());
  }
  return text += rest;
}

Value count_parts(const Value& self, const Arguments& arguments) {
  const auto [part, start, end] = arguments.bind("sub", "start", "end");
  const Value text = window(self, start, end);
  if (part.string().empty()) return length(text) + 1;
  return length(split<Side::start>(text, {{part}})) - 1;
}

std::string title(std::string_view text) {
  std::string result;
  bool in_word = false;
  for (const std::string_view character : characters(text)) {
    result += in_word ? to_lower(character) : to_upper(character);
    in_word = to_lower(character) != to_upper(character);
  }
  return result;
}

template <std::string (*change)(std::string_view)>
Value change_case(const Value& self, const Arguments& arguments) {
  arguments.bind();
  return change(self.string());
}

// Whether the text has letters with a case, and `change` leaves them as they are.
template <std::string (*change)(std::string_view)>
Value has_case(const Value& self, const Arguments& arguments) {
  const std::string& text = self.string();
  return change_case<change>(self, arguments) == self && to_lower(text) != to_upper(text);
}

template <bool (*... tests)(std::string_view)>
Value all_characters(const Value& self, const Arguments& arguments) {
  arguments.bind();
  const auto passes = [](std::string_view character) { return (tests(character) || ...); };
  return self.truthy() && std::ranges::all_of(characters(self.string()), passes);
}

Value format(const Value& self, const Arguments& arguments) {
  return format_braces(self.string(), arguments);
}

Value copy(const Value& self, const Arguments& arguments) {
  arguments.bind();
  return self;
}

Value get(const Value& self, const Arguments& arguments) {
  const auto [key, otherwise] = arguments.bind("key", "default");
  if (const Value* found = find(self.entries(), key)) return *found;
  return otherwise.is_absent() ? Value::none() : otherwise;
}

template <Value Dict::value_type::* part>
Value entry_parts(const Value& self, const Arguments& arguments) {
  arguments.bind();
  List parts;
  for (const auto& entry : self.entries()) parts.push_back(entry.*part);
  return {std::move(parts), Kind::view};
}

Value entries(const Value& self, const Arguments& arguments) {
  arguments.bind();
  return {pairs(self.entries()), Kind::view};
}

Value count_items(const Value& self, const Arguments& arguments) {
  return std::count(self.items().begin(), self.items().end(), arguments.bind("value")[0]);
}

Value index_of_item(const Value& self, const Arguments& arguments) {
  const List& items = self.items();
  const auto found = std::ranges::find(items, arguments.bind("value")[0]);
  if (found == items.end()) throw Fault("the list does not contain what index() looks for");
  return found - items.begin();
}

Value cycle(const Value& self, const Arguments& arguments) {
  if (arguments.positional.empty()) throw Fault("loop.cycle needs something to cycle through");
  return arguments.positional[self.loop_state().index % arguments.positional.size()];
}

// A null method is one that would change its object.
const Methods* methods_of(Kind kind) {
  static const Methods of_string{
      {"capitalize", change_case<capitalize>},
      {"count", count_parts},
      {"endswith", has_affix<Side::end>},
      {"find", find_method<Side::start>},
      {"format", format},
      {"index", index_method<Side::start>},
      {"isalnum", all_characters<is_letter, is_digit>},
      {"isalpha", all_characters<is_letter>},
      {"isdigit", all_characters<is_digit>},
      {"islower", has_case<to_lower>},
      {"isspace", all_characters<is_space>},
      {"isupper", has_case<to_upper>},
      {"join", join},
      {"lower", change_case<to_lower>},
      {"lstrip", strip_method<Side::start>},
      {"partition", partition<Side::start>},
      {"removeprefix", remove_affix<Side::start>},
      {"removesuffix", remove_affix<Side::end>},
      {"replace", replace},
      {"rfind", find_method<Side::end>},
      {"rindex", index_method<Side::end>},
      {"rpartition", partition<Side::end>},
      {"rsplit", split<Side::end>},
      {"rstrip", strip_method<Side::end>},
      {"split", split<Side::start>},
      {"splitlines", split_lines},
      {"startswith", has_affix<Side::start>},
      {"strip", strip_method<Side::both>},
      {"title", change_case<title>},
      {"upper", change_case<to_upper>},
  };
  static const Methods of_dict{
      {"copy", copy},
      {"get", get},
      {"items", entries},
      {"keys", entry_parts<&Dict::value_type::first>},
      {"values", entry_parts<&Dict::value_type::second>},
      {"clear", nullptr},
      {"pop", nullptr},
      {"popitem", nullptr},
      {"setdefault", nullptr},
      {"update", nullptr},
  };
  static const Methods of_list{
      {"copy", copy},      {"count", count_items}, {"index", index_of_item}, {"append", nullptr},
      {"clear", nullptr},  {"extend", nullptr},    {"insert", nullptr},      {"pop", nullptr},
      {"remove", nullptr}, {"reverse", nullptr},   {"sort", nullptr},
  };
  static const Methods of_loop{{"cycle", cycle}};
  switch (kind) {
    case Kind::string: return &of_string;
    case Kind::dict: return &of_dict;
    case Kind::list:
    case Kind::tuple: return &of_list;
    case Kind::loop: return &of_loop;
    default: return nullptr;
  }
}

std::optional<Value> loop_attribute(const Loop& loop, std::string_view name) {
  const List& items = loop.items.items();
  const std::size_t remaining = items.size() - loop.index - 1;
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "first") return loop.index == 0;
  if (name == "last") return remaining == 0;
  if (name == "length") return items.size();
  if (name == "revindex0") return remaining;
  if (name == "revindex") return remaining + 1;
  if (name == "previtem" && loop.index > 0) return items[loop.index - 1];
  if (name == "nextitem" && remaining > 0) return items[loop.index + 1];
  if (name == "depth0") return 0;
  if (name == "depth") return 1;
  return std::nullopt;
}

}  // namespace

std::optional<Value> find_member(const Value& object, std::string_view name) {
  const Methods* methods = methods_of(object.kind());
  if (methods == nullptr) return std::nullopt;
  const auto found = methods->find(name);
  if (found == methods->end()) {
    return object.is(Kind::loop) ? loop_attribute(object.loop_state(), name) : std::nullopt;
  }
  const Method method = found->second;
  if (method == nullptr) {
    return Value::undefined(
        fmt::format("a template may not change {}, so \"{}\"", object.type_name(), name));
  }
  return Value::function([=](const Arguments& arguments) { return method(object, arguments); },
                         object);
}

Value call_string_method(const Value& text, std::string_view name, const Arguments& arguments) {
  return methods_of(Kind::string)->at(name)(text, arguments);
}

}  // namespace ftune::jinja
