// What a run's examples would be like under other settings of its image processor.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "setup/setup.hpp"

namespace ftune {

struct SmallerPictures {
  std::string setting;               // For model.processor_args: "max_pixels: 262144".
  std::int64_t most_patches = 0;     // In one view.
  std::int64_t longest_example = 0;  // As `Setup`'s.
};

// The mildest first. None for a run without pictures, or a processor that has only one size.
std::vector<SmallerPictures> smaller_pictures(const Setup& setup);

// Examples that are cut to fewer tokens than this lose pictures. 0 if they have none.
std::int64_t end_of_pictures(const Setup& setup);

}  // namespace ftune
