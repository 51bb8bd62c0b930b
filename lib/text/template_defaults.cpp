#include "text/template_defaults.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <vector>

#include <fmt/ranges.h>

#include "support/json.hpp"

namespace ftune {
namespace {

// Neither writes anything, and the template after them starts on a line of its own, as before.
constexpr std::string_view kStart = "{#- The defaults that this model was trained with. -#}\n";
constexpr std::string_view kEnd = "\n{#- End of the defaults. #}\n";

constexpr std::string_view kTextAsParts = R"({%- set ftune = namespace(in_parts=[]) %}
{%- for message in messages %}
    {%- if message["content"] is string %}
        {%- set parts = [{"type": "text", "text": message["content"]}] %}
        {%- set ftune.in_parts = ftune.in_parts + [{"role": message["role"], "content": parts}] %}
    {%- else %}
        {%- set ftune.in_parts = ftune.in_parts + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = ftune.in_parts %})";

// Jinja spells strings, numbers and booleans as JSON does.
std::string literal(const Json& value) {
  if (value.is_null()) return "none";
  if (!value.is_structured())
    return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  std::vector<std::string> items;
  for (const auto& item : value.items())
    items.push_back((value.is_object() ? literal(item.key()) + ": " : "") + literal(item.value()));
  const std::string inside = fmt::to_string(fmt::join(items, ", "));
  return value.is_object() ? "{" + inside + " }" : "[" + inside + "]";
}

// No template can read an argument of any other name.
bool is_variable(const std::string& name) {
  constexpr auto kConstants =
      std::to_array<std::string_view>({"true", "false", "none", "True", "False", "None", "not"});
  const auto in_name = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  };
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name.front())) == 0 &&
         std::ranges::all_of(name, in_name) && std::ranges::count(kConstants, name) == 0;
}

std::string default_argument(const std::string& name, const Json& value) {
  // transformers always passes these, so a caller's can't be told from the tokenizer's.
  constexpr auto kTokens =
      std::to_array<std::string_view>({"bos_token", "eos_token", "pad_token", "unk_token"});
  std::string set = fmt::format("{{%- set {} = {} %}}", name, literal(value));
  if (std::ranges::count(kTokens, name) > 0) return set;
  const bool null_if_absent = name == "tools" || name == "documents";
  return fmt::format("{{%- if {} is not defined{} %}}{}{{%- endif %}}", name,
                     null_if_absent ? fmt::format(" or {} is none", name) : "", set);
}

std::string default_system_prompt(const std::string& text) {
  return fmt::format(
      "{{%- if messages and messages[0][\"role\"] not in [\"system\", \"developer\"] %}}\n"
      "    {{%- set messages = [{}] + messages %}}\n"
      "{{%- endif %}}",
      literal({{"role", "system"}, {"content", text}}));
}

}  // namespace

std::string with_defaults(const std::string& source, const std::string& system_prompt,
                          const std::string& arguments, bool wants_parts) {
  std::vector<std::string> lines;
  const Json values = Json::parse(arguments);
  for (const auto& item : values.items()) {
    if (is_variable(item.key())) lines.push_back(default_argument(item.key(), item.value()));
  }
  if (!system_prompt.empty()) lines.push_back(default_system_prompt(system_prompt));
  if (wants_parts) lines.emplace_back(kTextAsParts);
  // A template that came with such lines must keep them when the outermost are taken off.
  if (lines.empty() && !source.starts_with(kStart)) return source;
  return fmt::format("{}{}{}{}", kStart, fmt::join(lines, "\n"), kEnd, source);
}

std::string_view without_defaults(std::string_view exported) {
  const std::size_t end = exported.find(kEnd);  // No literal holds a bare newline.
  if (!exported.starts_with(kStart) || end == std::string_view::npos) return exported;
  return exported.substr(end + kEnd.size());
}

}  // namespace ftune
