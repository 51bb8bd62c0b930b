// The stages of Gated DeltaNet, in the order in which they first run.
#pragma once

#include "kernels/delta_net.hpp"

namespace ftune::kernels::scan::delta {

void convolve(const DeltaNet& job, Stream stream);
void prepare_chunks(const DeltaNet& job, int capability, Stream stream);
void scan_forward(const DeltaNet& job, int capability, Stream stream);
void gated_norm(const DeltaNet& job, Stream stream);

void gated_norm_backward(const DeltaNetBackward& job, Stream stream);
void scan_backward(const DeltaNetBackward& job, int capability, Stream stream);
void find_gradients(const DeltaNetBackward& job, int capability, Stream stream);
void convolve_backward(const DeltaNetBackward& job, Stream stream);

// What three of them start on Hopper.
void hopper_scan_forward(const DeltaNet& job, Stream stream);
void hopper_scan_backward(const DeltaNetBackward& job, Stream stream);
void hopper_find_gradients(const DeltaNetBackward& job, Stream stream);

// For decoding: all that comes before the norm.
void advance(const DeltaNet& job, Stream stream);

}  // namespace ftune::kernels::scan::delta
