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

  // In scratch memory: [count, patch_width].
  Tensor new_patches(std::int64_t count) const {
    return scratch({count, processor_.patch_width()}, options_);
  }
  // Writes the view's normalized patches, or without a view those of a black one. The host doesn't
  // wait for the device.
  void cut(const Pixels* view, const Grid& grid, const Tensor& patches) const;

 private:
  PictureProcessor processor_;
  at::TensorOptions options_;
  Tensor scale_;  // A level becomes level · scale + shift. Both are fp32, by channel.
  Tensor shift_;
};

}  // namespace ftune::vision
