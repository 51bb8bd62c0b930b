// The gated short convolution. ops/short_convolution.hpp says what it computes.
#pragma once

#include "kernels/recurrent.hpp"

namespace ftune::kernels {

// Of `convolved`, only the number of rows is used.
struct ShortConvolution : Recurrent {
  struct Sizes {
    int width;  // In whole packs.
    int taps;

    constexpr int channels() const { return width; }
    constexpr int padded_channels() const { return width; }
  };
  template <typename Element>
  struct Weights {
    Element* filter = nullptr;       // [width, taps]
    Element* filter_bias = nullptr;  // Optional.
  };

  Sizes sizes{};
  Weights<const void> weights;
};
void short_convolution(const ShortConvolution& job, Stream stream);
void short_convolution_step(const ShortConvolution& job, Stream stream);

// `output` is optional here.
struct ShortConvolutionBackward : ShortConvolution {
  Matrix output_gradient;
  Matrix key_gradient;      // The input's, with a row for each key.
  Weights<float> partials;  // Each is optional, and has `partial_rows` rows that sum to a gradient.
  int partial_rows = 0;
};
void short_convolution_backward(const ShortConvolutionBackward& job, Stream stream);

}  // namespace ftune::kernels
