#include "recipe/overrides.hpp"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "recipe/scalars.hpp"
#include "recipe/schema.hpp"
#include "recipe/yaml.hpp"
#include "support/error.hpp"

namespace ftune::recipe {
namespace {

// What a dotted name stands for: a section, a key, or an entry of a key that is a map.
struct Target {
  std::string name;
  std::vector<std::string> path;
  const Section* section = nullptr;
  const Key* key = nullptr;
  bool is_entry = false;
};

Target find_target(const std::string& name) {
  Target target{.name = name, .path = split_dotted(name)};
  const Section* section = find_section(target.path.front());
  const std::size_t depth = section == nullptr ? 0 : 1;
  target.section = section == nullptr ? &schema().front() : section;
  if (target.path.size() == depth) return target;

  target.key = target.section->find(target.path[depth]);
  if (target.key == nullptr) refuse_unknown_key(*target.section, target.path[depth], command_line);
  target.is_entry = target.path.size() > depth + 1;
  if (target.is_entry && target.key->shape != Shape::map) {
    throw InputError("{}: unknown key \"{}\". Give {} whole; expected {}", command_line, name,
                     target.section->dotted(target.key->name), target.key->expected);
  }
  return target;
}

// Text is not read as YAML unless it has to be, so that a prompt keeps its colons and hashes.
Value read_value(const Target& target, const std::optional<std::string>& text) {
  const Shape shape = target.key == nullptr ? Shape::map : target.key->shape;
  if (!text) {
    const bool is_switch = target.key == nullptr && target.section->switch_on != nullptr;
    if (shape == Shape::flag || is_switch) return plain_scalar("true", command_line);
    throw InputError("{}: --{} has no value; write --{}=VALUE", command_line, target.name,
                     target.name);
  }
  const bool collection = text->starts_with('[') || text->starts_with('{');
  const bool quoted = text->starts_with('"') || text->starts_with('\'');
  const bool is_yaml =
      (collection && (shape == Shape::list || shape == Shape::map)) || (quoted && target.is_entry);
  return is_yaml ? parse_override(target.name, *text) : plain_scalar(*text, command_line);
}

// Of two keys that exclude each other, the command line's wins over the file's.
void drop_rivals(Value& entries, const Section& section, const Key& key) {
  std::erase_if(entries.children, [&](const Value& entry) {
    const Key* other = section.find(entry.key);
    return other != nullptr && !entry.place.starts_with(command_line) &&
           (std::ranges::count(other->rivals, key.name) > 0 ||
            std::ranges::count(key.rivals, other->name) > 0);
  });
}

void set(Value& root, const Target& target, Value value) {
  if (target.key != nullptr && !target.section->name.empty() && !value.is_null()) {
    drop_rivals(root.reach(target.section->name, command_line), *target.section, *target.key);
  }
  Value& slot = root.reach(target.name, command_line);
  const bool already_on =
      target.key == nullptr && slot.is_map() && parse_boolean(value.text) == true;
  if (already_on && target.section->switch_on != nullptr) return;
  value.key = target.path.back();
  value.place = command_line;
  slot = std::move(value);
}

}  // namespace

std::vector<Override> read_overrides(std::span<const std::string> words) {
  std::vector<Override> overrides;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (!word.starts_with("--") || word == "--") {
      throw InputError(
          "{}: {} belongs to no key; write --section.key=VALUE, with quotes around a value that "
          "has spaces",
          command_line, quote(word));
    }
    const std::size_t equals = word.find('=');
    std::optional<std::string> text;
    if (equals != std::string::npos) {
      text = word.substr(equals + 1);
    } else if (i + 1 < words.size() && !words[i + 1].starts_with("--")) {
      text = words[++i];
    }
    overrides.push_back({.name = word.substr(0, equals).substr(2), .value = std::move(text)});
  }
  return overrides;
}

void apply_overrides(Value& root, std::span<const Override> overrides) {
  for (const auto& [name, text] : overrides) {
    const Target target = find_target(name);
    set(root, target, read_value(target, text));
  }
}

}  // namespace ftune::recipe
