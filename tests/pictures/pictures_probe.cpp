// Writes a picture to standard output as raw values.
//
//   pictures_probe pixels FILE          its height and width as int32, then its bytes of RGB
//   pictures_probe patches FILE MODEL   its patches as float32, through a loader with no room
#include <iostream>
#include <string>
#include <vector>

#include "pictures/decode.hpp"
#include "pictures/loader.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"

namespace ftune {
namespace {

template <typename Value>
void print_raw(const std::vector<Value>& values) {
  std::cout.write(reinterpret_cast<const char*>(values.data()),
                  static_cast<std::streamsize>(values.size() * sizeof(Value)));
}

void run(const std::vector<std::string>& words) {
  const std::string& file = words.at(1);
  const Pixels pixels = decode_picture(read_file(file));
  if (words.at(0) == "pixels") {
    print_raw(std::vector{pixels.size.height, pixels.size.width});
    return print_raw(pixels.rgb);
  }
  PictureLoader loader(read_picture_processor(words.at(2)).value(), /*budget=*/0);
  const Picture picture{.digest = hash_file(file),
                        .path = file,
                        .size = pixels.size,
                        .views = loader.processor().layout(pixels.size).views};
  loader.prefetch(std::vector{picture, picture});
  print_raw(*loader.get(picture));
}

}  // namespace
}  // namespace ftune

int main(int count, char** words) {
  try {
    ftune::run({words + 1, words + count});
  } catch (const ftune::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
