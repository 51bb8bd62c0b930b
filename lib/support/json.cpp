#include "support/json.hpp"

#include <algorithm>
#include <string_view>

#include "support/error.hpp"

namespace ftune {

Json read_json(const Path& path) {
  const std::string text = read_file(path);
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    const std::string_view before = std::string_view(text).substr(0, error.byte - 1);
    throw InputError("{}:{}:{}: not valid JSON: {}. Mend the file, or fetch it again",
                     path.string(), std::ranges::count(before, '\n') + 1,
                     before.size() - before.rfind('\n'), describe(error));
  } catch (const Json::exception& error) {
    throw InputError("{}: not valid JSON: {}", path.string(), describe(error));
  }
}

void write_json(const Path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

std::string describe(const nlohmann::detail::exception& error) {
  std::string_view text = error.what();
  for (const std::string_view lead : {"] ", " - "}) {
    if (const std::size_t at = text.find(lead); at != std::string_view::npos) {
      text.remove_prefix(at + lead.size());
    }
  }
  return std::string(text.substr(0, 200));
}

}  // namespace ftune
