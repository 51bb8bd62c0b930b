#include "recipe/encoding.hpp"

#include <algorithm>

#include "support/encoding.hpp"
#include "support/error.hpp"

namespace ftune::recipe {

std::string read_text(const Path& file) {
  std::string decoded;
  const bool is_whole =
      decode_text(read_file(file),
                  [&](std::string_view piece, std::string_view /*bytes*/) { decoded += piece; });
  std::string_view rest = decoded;
  if (constexpr std::string_view mark = "\xef\xbb\xbf"; rest.starts_with(mark))
    rest.remove_prefix(mark.size());

  std::string text;
  for (; !rest.empty(); rest.remove_prefix(1)) {
    if (rest.starts_with("\r\n")) continue;
    const char letter = rest.front() == '\r' ? '\n' : rest.front();
    if (static_cast<unsigned char>(letter) < 0x20 && letter != '\n' && letter != '\t') break;
    text += letter;
  }
  if (!is_whole || !rest.empty()) {
    throw InputError("{}:{}: this is not UTF-8 text; expected a YAML recipe, saved as UTF-8",
                     file.string(), std::ranges::count(text, '\n') + 1);
  }
  return text;
}

}  // namespace ftune::recipe
