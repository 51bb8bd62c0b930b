// The one declaration of every key, from which reading, overrides, writing and help all follow.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "recipe/recipe.hpp"
#include "recipe/types.hpp"
#include "recipe/value.hpp"

namespace ftune::recipe {

struct Key {
  std::string name;
  std::string help;  // Empty for a key that is described in another section.
  std::string expected;
  Shape shape;
  std::string json_schema;
  // Sets the key's field; false if the value is not as expected.
  std::function<bool(Recipe&, const Value&, const Context&)> read;
  std::function<std::string(const Recipe&)> write;

  // A key that is left out keeps the default of its field, but for these.
  bool is_required = false;
  void (*derive)(Recipe&) = nullptr;  // Sets it from earlier keys; `auto` asks for the same.
  bool derives_unasked = false;
  std::vector<std::string> rivals;  // Keys of the section that, when set, take its place.

  Key required() &&;
  Key automatic(void (*from_earlier_keys)(Recipe&)) &&;
  // The same, but only when the recipe says `auto`.
  Key on_request(void (*from_earlier_keys)(Recipe&)) &&;
  Key unless(std::string other) &&;
};

// A key that is held in the `field` of the struct that `part` picks from a recipe.
template <typename Pick, typename Part, typename T>
Key key(const char* name, Pick part, T Part::* field, const Type<T>& type, const char* help) {
  const auto read = [=](Recipe& recipe, const Value& value, const Context& context) {
    std::optional<T> item = type.read(value, context);
    if (!item) return false;
    part(recipe).*field = *std::move(item);
    return true;
  };
  return {.name = name,
          .help = help,
          .expected = type.expected,
          .shape = type.shape,
          .json_schema = type.json_schema,
          .read = read,
          .write = [=](const Recipe& recipe) { return type.write(part(recipe).*field); }};
}

struct Section {
  std::string name;  // Empty for the keys at the top.
  std::string help;
  std::vector<Key> keys;
  // For a section that can be switched off: makes room for its keys, and says whether there is.
  void (*switch_on)(Recipe&) = nullptr;
  bool (*is_on)(const Recipe&) = nullptr;
  bool blank_means_on = false;

  const Key* find(std::string_view key) const;
  std::string dotted(std::string_view key) const;
};

// In the order in which they are read; the keys at the top come first.
const std::vector<Section>& schema();

const Section* find_section(std::string_view name);

// Throws the InputError for a key that `section` lacks, with the one that was probably meant.
[[noreturn]] void refuse_unknown_key(const Section& section, const std::string& key,
                                     std::string_view place);

}  // namespace ftune::recipe
