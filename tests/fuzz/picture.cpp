// The input is a picture's file.
#include <optional>

#include "pictures/decode.hpp"
#include "support/error.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace ftune::fuzz {

void picture(std::string_view input) {
  const PictureSize size = check_picture(input);
  std::optional<Pixels> pixels;
  try {
    pixels = decode_picture(input);
  } catch (const InputError&) {
    require(false, "what passes the check can be decoded");
  }
  require(pixels->size == size, "the check gives the decoded size");
  require(std::ssize(pixels->rgb) == 3 * size.area(), "levels fill the size");
}

}  // namespace ftune::fuzz
