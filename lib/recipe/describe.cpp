// The functions of load.hpp that turn the schema into text.
#include "recipe/describe.hpp"

#include <algorithm>
#include <sstream>

#include <fmt/format.h>

#include "recipe/load.hpp"
#include "recipe/schema.hpp"

namespace ftune {
namespace {

using recipe::Key;
using recipe::schema;
using recipe::Section;
using recipe::wrap;

std::string default_of(const Section& section, const Key& key) {
  if (key.is_required) return "required";
  if (key.derives_unasked) return "auto";
  Recipe defaults{.output_dir = "runs/RECIPE_NAME"};
  if (section.switch_on != nullptr) section.switch_on(defaults);
  return key.write(defaults);
}

}  // namespace

std::string recipe::wrap(const std::string& paragraph, std::string_view margin) {
  constexpr std::size_t width = 80;
  std::string wrapped;
  std::string line;
  std::istringstream words(paragraph);
  for (std::string word; words >> word;) {
    if (!line.empty() && line.size() + 1 + word.size() > width) {
      wrapped += line + '\n';
      line.clear();
    }
    line.append(line.empty() ? margin : " ").append(word);
  }
  return wrapped + line + '\n';
}

std::string to_yaml(const Recipe& recipe) {
  std::string yaml;
  for (const Section& section : schema()) {
    if (section.is_on != nullptr && !section.is_on(recipe)) continue;
    if (!section.name.empty()) yaml += section.name + ":\n";
    for (const Key& key : section.keys) {
      const auto is_set = [&](const std::string& rival) {
        return section.find(rival)->write(recipe) != "null";
      };
      if (std::ranges::any_of(key.rivals, is_set)) continue;
      yaml +=
          fmt::format("{}{}: {}\n", section.name.empty() ? "" : "  ", key.name, key.write(recipe));
    }
  }
  return yaml;
}

std::vector<RecipeChange> differences(const Recipe& before, const Recipe& after) {
  std::vector<RecipeChange> changes;
  const auto compare = [&](std::string key, const auto& write) {
    if (write(before) != write(after))
      changes.push_back({std::move(key), write(before), write(after)});
  };
  for (const Section& section : schema()) {
    if (section.is_on == nullptr || (section.is_on(before) && section.is_on(after))) {
      for (const Key& key : section.keys) compare(section.dotted(key.name), key.write);
    } else {
      compare(section.name, [&](const Recipe& recipe) {
        return std::string(section.is_on(recipe) ? "on" : "off");
      });
    }
  }
  return changes;
}

std::string recipe_help() {
  std::string help = "Recipe keys, with their defaults. Each can be overridden as shown.\n";
  for (const Section& section : schema()) {
    help += '\n';
    if (!section.name.empty()) help += wrap(section.name + ": " + section.help, "");
    for (const Key& key : section.keys) {
      if (key.help.empty()) continue;
      help += fmt::format("  --{}{}{}\n", section.dotted(key.name), key.is_required ? " is " : "=",
                          default_of(section, key));
      help += wrap(fmt::format("{} Takes {}.", key.help, key.expected), "      ");
    }
  }
  return help;
}

std::string recipe_reference() {
  const auto in_cell = [](std::string_view text) {
    std::string cell;
    for (const char letter : text) cell += letter == '|' ? "\\|" : std::string(1, letter);
    return cell;
  };
  std::string page;
  for (const Section& section : schema()) {
    if (!section.name.empty())
      page += fmt::format("\n### {}\n\n{}\n\n", section.name, section.help);
    page += "| key | default | values | meaning |\n|---|---|---|---|\n";
    for (const Key& key : section.keys) {
      if (key.help.empty()) continue;
      page +=
          fmt::format("| `{0}` | {1}{2}{1} | {3} | {4} |\n", key.name, key.is_required ? "" : "`",
                      default_of(section, key), key.expected, in_cell(key.help));
    }
  }
  return page;
}

}  // namespace ftune
