// The schema as a JSON Schema. It has the usual spellings of a value, and the loader takes more.
#include <algorithm>

#include <fmt/format.h>

#include "recipe/load.hpp"
#include "recipe/schema.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

using recipe::Key;
using recipe::Section;

void add_choices(const Json& schema, Json& choices) {
  if (schema.contains("anyOf")) {
    for (const Json& choice : schema["anyOf"]) add_choices(choice, choices);
  } else if (std::ranges::count(choices, schema) == 0) {
    choices.push_back(schema);
  }
}

Json describe_key(const Key& key) {
  // The keys of validation_dataset are described under dataset.
  const std::string& help =
      key.help.empty() ? recipe::find_section("dataset")->find(key.name)->help : key.help;
  Json choices = Json::array();
  add_choices(Json::parse(key.json_schema), choices);
  choices.push_back({{"$ref", "#/definitions/variable"}});
  return {{"description", fmt::format("{} Takes {}.", help, key.expected)}, {"anyOf", choices}};
}

bool is_required(const Section& section) {
  return section.switch_on == nullptr && std::ranges::any_of(section.keys, &Key::is_required);
}

Json describe_section(const Section& section) {
  Json json{{"description", section.help}, {"type", Json::array({"object"})}};
  for (const Key& key : section.keys) {
    json["properties"][key.name] = describe_key(key);
    if (!key.is_required) continue;
    if (key.rivals.empty()) {
      json["required"].push_back(key.name);
    } else if (section.switch_on == nullptr) {
      json["anyOf"].push_back({{"required", Json::array({key.name})}});
      for (const std::string& rival : key.rivals)
        json["anyOf"].push_back({{"required", Json::array({rival})}});
    }
  }
  json["additionalProperties"] = false;
  if (section.switch_on != nullptr) json["type"].push_back("boolean");
  if (!is_required(section)) json["type"].push_back("null");
  return json;
}

}  // namespace

std::string recipe_json_schema() {
  Json json{{"$schema", "http://json-schema.org/draft-07/schema#"}, {"title", "ftune recipe"}};
  for (const Section& section : recipe::schema()) {
    const Json described = describe_section(section);
    if (section.name.empty()) {
      json.update(described);
      continue;
    }
    json["properties"][section.name] = described;
    if (is_required(section)) json["required"].push_back(section.name);
  }
  json["description"] = "A recipe for ftune.";
  json["type"] = "object";
  json["definitions"]["variable"] = {{"type", "string"}, {"pattern", R"(\$\{)"}};
  return json.dump(2) + '\n';
}

}  // namespace ftune
