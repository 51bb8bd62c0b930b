// The device's share of an image processor. Pixels cross the bus as bytes, which for Qwen is an
// eighth of what its patches take in fp32.
#pragma once

#include <cstdint>

#include "model/vision/grid.hpp"
#include "pictures/processor.hpp"
#include "tensor/tensor.hpp"

namespace ftune::vision {

class Patcher {
 public:
  // See Description::centres_pixels.
  Patcher(const PictureProcessor& processor, bool centres_pixels, at::TensorOptions options);

  // The view's normalized patches, in scratch memory: [patches, patch_width]. Without a view, those
  // of a black one. The host doesn't wait for the device.
  Tensor cut(const Pixels* view, const Grid& grid) const;

 private:
  PictureProcessor processor_;
  at::TensorOptions options_;
  Tensor scale_;  // A level becomes level · scale + shift. Both are fp32, by channel.
  Tensor shift_;
};

}  // namespace ftune::vision
