#include "support/encoding.hpp"

#include <cerrno>
#include <cstdint>
#include <memory>
#include <string>

#include <iconv.h>

#include "support/error.hpp"
#include "support/files.hpp"

namespace ftune {

bool decode_text(std::string_view bytes,
                 const std::function<void(std::string_view piece, std::string_view from)>& take) {
  iconv_t converter = iconv_open("UTF-8", is_utf16(bytes) ? "UTF-16" : "UTF-8");
  if (reinterpret_cast<std::intptr_t>(converter) == -1)
    throw Error("the C library can't convert text: {}", last_system_error());
  const std::unique_ptr<void, int (*)(iconv_t)> closer(converter, iconv_close);

  std::string piece(1 << 20, '\0');
  for (bool is_full = true; is_full;) {
    char* from = const_cast<char*>(bytes.data());
    char* to = piece.data();
    std::size_t unread = bytes.size();
    std::size_t room = piece.size();
    is_full = iconv(converter, &from, &unread, &to, &room) == SIZE_MAX && errno == E2BIG;
    take({piece.data(), to}, bytes.substr(0, bytes.size() - unread));
    bytes.remove_prefix(bytes.size() - unread);
  }
  return bytes.empty();
}

}  // namespace ftune
