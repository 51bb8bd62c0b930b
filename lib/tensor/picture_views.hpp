// Resizing, as a processor does it. It is here because torchvision's resizing is LibTorch's.
#pragma once

#include <vector>

#include "pictures/pixels.hpp"
#include "pictures/processor.hpp"

namespace ftune {

// The pixels of each view of the picture's layout. The arithmetic is in integers, so the result
// doesn't depend on threads.
std::vector<Pixels> views_of(Pixels picture, const PictureProcessor& processor);

}  // namespace ftune
