// Where a file's bytes become text. A byte-order mark decides, and nothing is guessed.
#pragma once

#include <functional>
#include <string_view>

namespace ftune {

// Any other text is UTF-8.
inline bool is_utf16(std::string_view bytes) {
  return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
}

// Gives `take` the text in UTF-8, a piece at a time, each with the bytes that it came from. Returns
// false, and stops, at a byte that is not in the encoding.
bool decode_text(std::string_view bytes,
                 const std::function<void(std::string_view piece, std::string_view from)>& take);

}  // namespace ftune
