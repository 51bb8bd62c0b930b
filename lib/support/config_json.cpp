#include "support/config_json.hpp"

#include <algorithm>
#include <string>
#include <string_view>

#include "support/error.hpp"

namespace ftune {
namespace {

std::string as_strict_json(std::string text) {
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    if (rest.front() == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (rest.front() == '\\') ++at;
    } else if (rest.starts_with("Infinity")) {
      text.replace(at, 8, "3e38    ");  // As long, so that columns stay right.
    } else if (rest.starts_with("NaN")) {
      text.replace(at, 3, "null");
    }
  }
  return text;
}

}  // namespace

Json read_config_json(const Path& file) {
  const std::string text = as_strict_json(read_file(file));
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    const std::string_view before = std::string_view(text).substr(0, error.byte - 1);
    throw InputError("{}:{}:{}: not valid JSON: {}. Mend the file, or fetch it again",
                     file.string(), std::ranges::count(before, '\n') + 1,
                     before.size() - before.rfind('\n'), describe(error));
  } catch (const Json::exception& error) {
    throw InputError("{}: not valid JSON: {}", file.string(), describe(error));
  }
}

}  // namespace ftune
