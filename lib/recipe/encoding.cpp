#include "recipe/encoding.hpp"

#include <algorithm>
#include <cstdint>

#include <iconv.h>

#include "support/error.hpp"

namespace ftune::recipe {
namespace {

struct Decoded {
  std::string text;  // In UTF-8, up to the first byte that is not in the encoding.
  bool whole;
};

Decoded decode(std::string bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) return {.text = "", .whole = false};
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return {.text = std::move(text), .whole = unread == 0};
}

// Windows PowerShell writes UTF-16 when output is redirected to a file.
const char* encoding_of(std::string_view bytes) {
  return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff") ? "UTF-16" : "UTF-8";
}

}  // namespace

std::string read_text(const Path& file) {
  const std::string bytes = read_file(file);
  const Decoded decoded = decode(bytes, encoding_of(bytes));
  std::string_view rest = decoded.text;
  if (constexpr std::string_view mark = "\xef\xbb\xbf"; rest.starts_with(mark)) {
    rest.remove_prefix(mark.size());
  }
  std::string text;
  for (; !rest.empty(); rest.remove_prefix(1)) {
    if (rest.starts_with("\r\n")) continue;
    const char letter = rest.front() == '\r' ? '\n' : rest.front();
    if (static_cast<unsigned char>(letter) < 0x20 && letter != '\n' && letter != '\t') break;
    text += letter;
  }
  if (!decoded.whole || !rest.empty()) {
    throw InputError("{}:{}: this is not UTF-8 text; expected a YAML recipe, saved as UTF-8",
                     file.string(), std::ranges::count(text, '\n') + 1);
  }
  return text;
}

bool is_utf8(std::string_view bytes) { return decode(std::string(bytes), "UTF-8").whole; }

}  // namespace ftune::recipe
