// Values that are maps with keys of their own, such as a reward or a tool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "recipe/scalars.hpp"
#include "recipe/types.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {

enum class Need : std::uint8_t { optional, required };

// One key of a map that is read into an `Item`.
template <typename Item>
struct MapField {
  template <typename T, typename Owner>
  MapField(const char* key, T Owner::* member, const Type<T>& type, Need need = Need::optional)
      : name(key),
        expected(type.expected),
        json_schema(type.json_schema),
        is_required(need == Need::required),
        read([=](Item& item, const Value& value, const Context& context) {
          std::optional<T> found = type.read(value, context);
          if (!found) return false;
          item.*member = *std::move(found);
          return true;
        }),
        write([=](const Item& item) { return type.write(item.*member); }) {}

  void read_from(const Value& entries, Context context, Item& item) const {
    context.key += "." + name;
    const Value* value = entries.find(name);
    if (value == nullptr && is_required) {
      throw InputError("{}: {} is missing; give {}", entries.place, context.key, expected);
    }
    if (value != nullptr && !read(item, *value, context)) {
      throw InputError("{}: {} is {}; expected {}", value->place, context.key, shown(*value),
                       expected);
    }
  }

  std::string name;
  std::string expected;
  std::string json_schema;
  bool is_required;
  std::function<bool(Item&, const Value&, const Context&)> read;
  std::function<std::string(const Item&)> write;
};

// Refuses any other key, saying what `kind` takes.
template <typename Item>
void read_fields(const std::vector<MapField<Item>>& fields, const Value& entries,
                 const Context& context, std::string_view kind, Item& item) {
  std::vector<std::string> known(fields.size());
  std::ranges::transform(fields, known.begin(), &MapField<Item>::name);
  for (const Value& entry : entries.children) {
    if (std::ranges::count(known, entry.key) > 0) continue;
    throw InputError("{}: {} has the key {}; {} takes {}.{}", entry.place, context.key,
                     quote(entry.key), kind, fmt::join(known, ", "),
                     did_you_mean(entry.key, known));
  }
  for (const MapField<Item>& field : fields) field.read_from(entries, context, item);
}

template <typename Item>
std::string write_fields(const std::vector<MapField<Item>>& fields, const Item& item) {
  std::vector<std::string> entries;
  entries.reserve(fields.size());
  for (const MapField<Item>& field : fields)
    entries.push_back(field.name + ": " + field.write(item));
  return fmt::format("{{{}}}", fmt::join(entries, ", "));
}

template <typename Item>
std::string json_schema_of(const std::vector<MapField<Item>>& fields) {
  std::vector<std::string> properties;
  std::vector<std::string> required;
  for (const MapField<Item>& field : fields) {
    properties.push_back(quote(field.name) + ": " + field.json_schema);
    if (field.is_required) required.push_back(quote(field.name));
  }
  return fmt::format(
      R"({{"type": "object", "properties": {{{}}}, "required": [{}], "additionalProperties": false}})",
      fmt::join(properties, ", "), fmt::join(required, ", "));
}

// What every program that runs in child processes takes.
template <typename Item>
std::vector<MapField<Item>> process_fields() {
  return {{"timeout_s", &ProgramRecipe::timeout_s, real(positive)},
          {"workers", &ProgramRecipe::workers, whole(1, 256)},
          {"concurrency", &ProgramRecipe::concurrency, nullable(whole(1, 4096), "auto")}};
}

}  // namespace ftune::recipe
