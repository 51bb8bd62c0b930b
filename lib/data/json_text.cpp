#include "data/json_text.hpp"

#include <algorithm>
#include <cctype>
#include <utility>
#include <vector>

#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// Receives the parser's events. The library's own builder would keep the last of two equal keys.
class StrictBuilder {
 public:
  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(Json::number_integer_t value) { return add(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }

  // An integer beyond 64 bits comes here too, without its last digits.
  bool number_float(double value, const std::string& spelling) {
    if (spelling.find_first_of(".eE") != std::string::npos) return add(value);
    throw InputError("the integer {:.40} needs more than 64 bits; write it as a string", spelling);
  }

  bool key(std::string& name) {
    constexpr std::size_t most_keys = 10'000;
    std::vector<std::string>& keys = open_.back().keys;
    if (keys.size() == most_keys) throw InputError("an object has more than {} keys", most_keys);
    if (std::ranges::find(keys, name) != keys.end()) {
      throw InputError("the key {} is given twice; keep one", show(name));
    }
    keys.push_back(std::move(name));
    return true;
  }

  // An object copies its values whenever it grows, so it is made only once its size is known.
  bool end_object() {
    Collection& closed = open_.back();
    Json::object_t entries;
    entries.reserve(closed.keys.size());
    for (std::size_t i = 0; i < closed.keys.size(); ++i) {
      entries.emplace_back(std::move(closed.keys[i]), std::move(closed.values[i]));
    }
    open_.pop_back();
    return add(std::move(entries));
  }

  bool end_array() {
    Json list(std::move(open_.back().values));
    open_.pop_back();
    return add(std::move(list));
  }

  static bool parse_error(std::size_t byte, const std::string& /*token*/,
                          const nlohmann::detail::exception& error) {
    // What the parser last read may be long, and need not be UTF-8.
    const std::string reason = describe(error);
    throw InputError("not valid JSON at byte {}: {}", byte,
                     reason.substr(0, std::min<std::size_t>(reason.find("; last read"), 200)));
  }

 private:
  struct Collection {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool open() {
    constexpr std::size_t deepest = 100;
    if (open_.size() == deepest) throw InputError("the JSON is nested more than {} deep", deepest);
    open_.emplace_back();
    return true;
  }

  bool add(Json value) {
    (open_.empty() ? root_ : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  Json root_;
  std::vector<Collection> open_;
};

}  // namespace

Json parse_strictly(std::string_view text) {
  // The parser would take a zero byte for the end of the text.
  if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos) {
    throw InputError("not valid JSON: byte {} is zero", zero + 1);
  }
  StrictBuilder builder;
  Json::sax_parse(text, &builder);
  return builder.take();
}

void unquote(Json& value, const std::string& place) {
  if (!value.is_string()) return;
  const auto& text = value.get_ref<const std::string&>();
  try {
    value = trim(text).empty() ? Json() : parse_strictly(text);
  } catch (const InputError& error) {
    throw InputError("{} should hold JSON: {}", place, error.what());
  }
}

std::string to_spaced_text(const Json& value) {
  if (!value.is_structured()) return value.dump();
  std::string text;
  for (const auto& item : value.items()) {
    if (!text.empty()) text += ", ";
    if (value.is_object()) text += Json(item.key()).dump() + ": ";
    text += to_spaced_text(item.value());
  }
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

Json* find_loosely(Json& object, std::string_view key) {
  if (!object.is_object()) return nullptr;
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::vector<Json*> alike;
  for (auto& [name, value] : object.get_ref<Json::object_t&>()) {
    if (name == key) return &value;
    if (std::ranges::equal(trim(name), key, {}, lower, lower)) alike.push_back(&value);
  }
  if (alike.size() > 1) throw InputError("two keys read as \"{}\"; rename one", key);
  return alike.empty() ? nullptr : alike.front();
}

Json& field(Json& object, const char* key, const std::string& place) {
  if (!object.is_object()) refuse(place, object, "an object");
  if (!object.contains(key)) throw InputError("{} has no \"{}\"; add it", place, key);
  return object[key];
}

std::vector<std::string> words_of(std::string_view key) {
  std::vector<std::string> words;
  unsigned char before = ' ';
  for (const unsigned char letter : key) {
    if (std::isalpha(letter) != 0) {
      const bool is_hump = std::islower(before) != 0 && std::isupper(letter) != 0;
      if (std::isalpha(before) == 0 || is_hump) words.emplace_back();
      words.back() += static_cast<char>(std::tolower(letter));
    }
    before = letter;
  }
  return words;
}

bool is_blank(const Json& value) {
  if (!value.is_string()) return value.empty();
  const std::string_view text = trim(value.get_ref<const std::string&>());
  return text.empty() || text == "[]";
}

std::optional<bool> as_flag(const Json& value) {
  if (value.is_structured()) return std::nullopt;
  const std::string text =
      value.is_string() ? lower_case(trim(value.get_ref<const std::string&>())) : value.dump();
  if (text == "true" || text == "1" || text == "1.0") return true;
  if (text == "false" || text == "0" || text == "0.0") return false;
  return std::nullopt;
}

std::string take_text(Json& value, const std::string& place) {
  if (value.is_number() || value.is_boolean()) return value.dump();
  if (!value.is_string()) refuse(place, value, "a string");
  return std::move(value.get_ref<std::string&>());
}

std::string show(const Json& value) {
  if (value.is_object()) return "an object";
  if (value.is_array()) return value.empty() ? "an empty list" : "a list";
  constexpr std::size_t longest = 40;
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  return text.size() <= longest ? text : "a long string";
}

void refuse(const std::string& place, const Json& value, std::string_view expected) {
  throw InputError("{} is {}; expected {}", place, show(value), expected);
}

}  // namespace ftune
