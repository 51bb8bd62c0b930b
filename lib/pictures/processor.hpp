// A model's image processor, as its processor_config.json and preprocessor_config.json state it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "pictures/pixels.hpp"
#include "support/files.hpp"
#include "support/picture.hpp"

namespace ftune {

// Qwen: each side is rounded to whole tokens, within a range of areas.
struct NativeResolution {
  std::int64_t min_pixels = 0;
  std::int64_t max_pixels = 0;
};
// Gemma 3: every picture is stretched to one size.
struct FixedResolution {
  PictureSize size;
  std::int32_t tokens = 0;
};
// Gemma 4: every picture is scaled to nearly one number of tokens.
struct TokenBudget {
  std::int32_t tokens = 0;
};
// SmolVLM: square tiles, row by row, and then the whole picture as one more.
struct Tiling {
  std::int32_t longest_edge = 0;
  std::int32_t tile = 0;
  std::int32_t tokens = 0;  // Of one tile.
  bool splits = true;
};

// The values are Pillow's, as a processor's `resample` has them.
enum class Filter : std::uint8_t { lanczos = 1, bilinear = 2, bicubic = 3 };

// How the values of one patch are ordered, and the patches of one view.
enum class PatchOrder : std::uint8_t {
  channels_first,  // [3, patch, patch], as a convolution's weight; patches row by row.
  channels_last,   // [patch, patch, 3]; patches row by row. Gemma 4.
  merged,          // [3, frames, patch, patch]; each token's patches together. Qwen.
};

// What becomes of a picture of one size.
struct PictureLayout {
  std::vector<PictureSize> resizes;  // One after another.
  std::vector<PictureView> views;    // Without their first_token.
  std::int32_t tile_columns = 0;     // 0 unless it is split.
  // A view's size before the margin that fills no patch is cut off, as a convolution would.
  PictureSize untrimmed;
};

struct PictureProcessor {
  std::variant<NativeResolution, FixedResolution, TokenBudget, Tiling> sizing;
  Filter filter = Filter::bicubic;
  std::int32_t patch = 0;   // A patch's side, in pixels.
  std::int32_t merge = 1;   // A token's side, in patches, where sizes depend on that.
  std::int32_t frames = 1;  // How often a patch is repeated, as the frames of a video.
  PatchOrder order = PatchOrder::channels_first;
  // A level of 0 to 255 becomes (level * rescale - mean) / deviation.
  double rescale = 1.0 / 255;
  std::array<float, 3> mean{0, 0, 0};
  std::array<float, 3> deviation{1, 1, 1};
  std::string mark;         // The token that the chat template writes for a picture.
  std::string placeholder;  // The token whose embedding the tower's output replaces.
  std::string opening;      // The processor's tokens around the placeholders, if any.
  std::string closing;

  // Throws InputError for a shape that the processor refuses.
  PictureLayout layout(PictureSize size) const;
  // What the processor writes in place of the mark.
  std::string text(const PictureLayout& layout) const;

  std::int64_t patch_width() const { return std::int64_t{3} * frames * patch * patch; }
  std::int64_t patch_count(PictureSize view) const { return view.area() / patch / patch; }
};

// Nothing if the model takes no pictures that ftune knows how to give it. Throws InputError if it
// does, and its processor's files are missing or ask for what ftune can't do. `processor_args` is
// the recipe's JSON object, which overrules their sizes.
std::optional<PictureProcessor> read_picture_processor(const Path& model_folder,
                                                       std::string_view processor_args = "{}");

}  // namespace ftune
