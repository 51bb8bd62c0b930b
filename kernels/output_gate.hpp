#pragma once

#include "kernels/head_matrix.hpp"

namespace ftune::kernels {

// All have one shape. With a `gradient` it is the backward pass too, which changes that in place.
struct OutputGate {
  HeadMatrix values;
  HeadMatrix gates;
  HeadMatrix output;
  HeadMatrix gradient;
  HeadMatrix gate_gradient;
};
void output_gate(const OutputGate& job, Stream stream);

}  // namespace ftune::kernels
