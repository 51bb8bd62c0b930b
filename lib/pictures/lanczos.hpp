#pragma once

#include "pictures/pixels.hpp"

namespace ftune {

// Gives Pillow's very levels. LibTorch has this filter only from 2.12 on.
Pixels resize_with_lanczos(Pixels pixels, PictureSize size);

}  // namespace ftune
