#include "data/xlam.hpp"

#include <map>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::string_view optional_of = "optional[";

// `type` is in lower case, as in "list[int]" or "str, optional". Any that JSON lacks is a string.
std::string_view schema_type(std::string_view type) {
  static const std::map<std::string_view, std::string_view> types{
      {"int", "integer"},   {"integer", "integer"}, {"float", "number"},    {"double", "number"},
      {"number", "number"}, {"bool", "boolean"},    {"boolean", "boolean"}, {"list", "array"},
      {"tuple", "array"},   {"set", "array"},       {"array", "array"},     {"dict", "object"},
      {"object", "object"}};
  if (type.starts_with(optional_of)) type.remove_prefix(optional_of.size());
  const auto found = types.find(trim(type.substr(0, type.find_first_of("[],"))));
  return found == types.end() ? "string" : found->second;
}

Json schema_of(const Json& parameters, const std::string& place) {
  if (!parameters.is_null() && !parameters.is_object()) refuse(place, parameters, "an object");
  if (parameters.contains("type") && parameters["type"] == "object") return parameters;
  Json schema{{"type", "object"}, {"properties", Json::object()}};
  for (const auto& item : parameters.items()) {
    Json parameter = item.value();
    // A table gives each tool the parameters of all the others, as nulls.
    if (parameter.is_null()) continue;
    const std::string where = fmt::format("{}.{}", place, item.key());
    if (!parameter.is_object()) refuse(where, parameter, "an object");
    const std::string type =
        parameter.contains("type") ? lower_case(take_text(parameter["type"], where + ".type")) : "";
    Json property{{"type", schema_type(type)},
                  {"description", parameter.value("description", Json(""))}};
    for (const char* key : {"enum", "default"}) {
      if (parameter.contains(key)) property[key] = parameter[key];
    }
    schema["properties"][item.key()] = std::move(property);
    if (!parameter.contains("default") && type.find("optional") == std::string::npos)
      schema["required"].push_back(item.key());
  }
  return schema;
}

void rewrite_tool(Json& tool, const std::string& place) {
  if (tool.contains("function")) return;
  const Json name = field(tool, "name", place);
  Json function{{"name", name},
                {"description", tool.value("description", Json(""))},
                {"parameters", schema_of(tool.value("parameters", Json()), place + ".parameters")}};
  tool = Json{{"type", "function"}, {"function", std::move(function)}};
}

}  // namespace

Json read_xlam(const Columns& row) {
  const std::string key = row.key("tools");
  Json tools = read_tools(std::move(row["tools"]), key);
  for (std::size_t i = 0; i < tools.size(); ++i)
    rewrite_tool(tools[i], fmt::format("{}[{}]", key, i));
  row["tools"] = std::move(tools);

  Json& calls = row.list("answers");
  if (!calls.is_array()) refuse("answers", calls, "a list of calls");
  for (std::size_t i = 0; i < calls.size(); ++i) {
    for (const char* part : {"name", "arguments"})
      field(calls[i], part, fmt::format("answers[{}]", i));
  }
  Json reply = make_message("assistant", "");
  reply["tool_calls"] = std::move(calls);
  return read_messages(
      Json::array({make_message("user", row.take_text("query")), std::move(reply)}), "messages");
}

}  // namespace ftune
