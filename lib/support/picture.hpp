// What an example says of its pictures. It holds no pixels; tensor/picture_loader.hpp gives those.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ftune {

struct PictureSize {
  std::int32_t height = 0;
  std::int32_t width = 0;

  std::int64_t area() const { return std::int64_t{height} * width; }
  bool operator==(const PictureSize&) const = default;
};

// What the vision tower sees at once: a whole picture, or one of SmolVLM's tiles. Its placeholders
// are the ids [first_token, first_token + token_count) of the example, and none is a target.
struct PictureView {
  PictureSize size;  // In pixels, after resizing. Each side is a whole number of patches.
  std::int32_t first_token = 0;
  std::int32_t token_count = 0;

  bool operator==(const PictureView&) const = default;
};

struct Picture {
  std::string digest;  // SHA-256 of its file's bytes. Equal digests give equal views.
  std::string name;    // For messages: the path as the row has it, or "images[0]".
  std::string path;    // Absolute. Only a picture that ftune makes itself has none,
  std::string bytes;   // and has its file's bytes here.
  // If the row itself held the file, `path` is a temporary one, of which it is this part.
  std::int64_t offset = 0;
  std::int64_t byte_count = 0;
  PictureSize size;  // Upright, before resizing.
  // The ids [begin, end) are its placeholders and the tokens that the processor puts around them.
  // An example is never cut between the two.
  std::int32_t begin = 0;
  std::int32_t end = 0;
  std::vector<PictureView> views;  // In the order of their tokens.

  bool is_inline() const { return byte_count > 0; }
  // Its file, as that is now. Throws InputError if it can't be read.
  std::string read_bytes() const;

  std::int64_t token_count() const {
    std::int64_t count = 0;
    for (const PictureView& view : views) count += view.token_count;
    return count;
  }
  bool operator==(const Picture&) const = default;
};

}  // namespace ftune
